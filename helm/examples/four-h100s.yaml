# Qwen3.6-27B-FP8 on one node with four H100s and at least 512 GiB of memory: a replica on each GPU.
vllm:
  model: Qwen/Qwen3.6-27B-FP8
  replicas: 4
  cpu: 8
  memoryGi: 112
  offloading:
    sizeGi: 80
  extraArgs:
    - --reasoning-parser=qwen3
    - --enable-auto-tool-choice
    - --tool-call-parser=qwen3_coder
  # To download the weights once, make a claim of 100Gi. On one node, ReadWriteOnce will do.
  # cacheVolume:
  #   persistentVolumeClaim: {claimName: models}
