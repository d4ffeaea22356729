# A trial with no GPU, on 4 cores and 12 GiB. The replicas' image is the `cpu` target of deploy/Dockerfile.
vllm:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  image:
    repository: kvroute
    tag: 0.1.0-cpu
  gpus: 0
  cpu: 1
  memoryGi: 4
  env:
    KVROUTE_CPU_ENGINE: "1"
    OMP_NUM_THREADS: "1"
  extraArgs:
    - --enforce-eager
    - --block-size=16
  tolerations: []
router:
  resources:
    requests: {cpu: 100m, memory: 256Mi}
