# Routers in front of vLLM pods that already run in the release's namespace.
vllm:
  enabled: false
existing:
  selector:
    app: vllm
