# docs/kubernetes.md explains the parts. values.schema.json refuses any key that is not here.

# For the routers, the publishers and `helm test`. None is published: docs/deploy.md says how to build it.
image:
  repository: kvroute
  tag: ""  # default: the chart's appVersion
  pullPolicy: IfNotPresent
imagePullSecrets: []
fullnameOverride: ""

vllm:
  enabled: true  # false for routers alone; see `existing`
  model: Qwen/Qwen3-8B  # a name on Hugging Face, or a folder in a volume
  servedName: ""  # what clients call it; default: model
  replicas: 2
  minReplicas: 1  # these two replace `replicas` under autoscaling
  maxReplicas: 8
  image:
    repository: vllm/vllm-openai
    tag: v0.36.0
    pullPolicy: IfNotPresent
  gpus: 1  # for each replica; also its tensor-parallel size, unless extraArgs divide them
  gpuResource: nvidia.com/gpu
  cpu: 4  # a request, with no limit: a throttled engine stalls the GPU
  memoryGi: 64  # request and limit, including the offloaded cache
  offloading:
    enabled: true  # host memory as a second cache tier
    sizeGi: 0  # default: half of memoryGi, or what the engine leaves if that is less
  # vLLM's default on large GPUs, 1,024, is more than a hybrid model has states for, and it would not start.
  maxSequences: 256  # 0 leaves it to vLLM
  # Any volume source, for weights and compiled kernels. The default, an emptyDir, fills again for each pod.
  cacheVolume: {}
  extraArgs: []  # for `vllm serve`
  env: {}  # NAME: value, or NAME: {secretKeyRef: ...}
  port: 8000
  startupSeconds: 1800  # to download, load and compile
  noticeSeconds: 5  # for the routers to hear that a pod is terminating
  drainSeconds: 180  # then for its requests to finish, before vLLM gets SIGTERM
  rollingUpdate:
    maxSurge: 0  # a surge needs a spare GPU
    maxUnavailable: 1
  podSecurityContext:  # the official image's own non-root user
    runAsUser: 2000
    runAsGroup: 0
    fsGroup: 0
  runtimeClassName: ""
  priorityClassName: ""
  nodeSelector: {}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  affinity: {}
  topologySpreadConstraints: []  # default: over nodes and zones, where possible
  podAnnotations: {}
  podLabels: {}
  extraVolumes: []
  extraVolumeMounts: []

# Several models. Each entry is a Deployment with the values under `vllm`, and its own on top:
#   chat: {model: Qwen/Qwen3-8B, replicas: 4}
#   code: {model: Qwen/Qwen3-32B, gpus: 2, memoryGi: 128}
models: {}

publisher:
  resources:
    requests: {cpu: 100m, memory: 256Mi}
    limits: {memory: 1Gi}

# Replicas that this chart does not run.
existing:
  selector: {}  # their pods' labels; needs vllm.enabled=false
  namespace: ""  # default: the release's
  port: 0  # default: each pod's port named http, else its first, else 8000
  isolate: false  # add a NetworkPolicy that lets only the routers reach those pods
  urls: []
  dns: []  # URLs whose host has an address for each replica, such as a headless Service
  keySecret: {name: "", key: api-key}  # the key that they demand

router:
  replicas: 2
  policy: cache_aware
  maxHoldSeconds: 45  # keep it under the timeout of whatever stands in front
  logLevel: info
  extraArgs: []  # for `kvroute serve`
  env: {}
  port: 30000
  adminPort: 29000
  noticeSeconds: 10  # on SIGTERM, go on accepting while Services and ingresses catch up
  drainSeconds: 180
  resources:
    requests: {cpu: 1, memory: 1Gi}
    limits: {memory: 4Gi}
  podSecurityContext:
    runAsUser: 10001
    runAsGroup: 10001
    fsGroup: 10001
  priorityClassName: ""
  nodeSelector: {}
  tolerations: []
  affinity: {}
  topologySpreadConstraints: []
  podAnnotations: {}
  podLabels: {}
  extraVolumes: []
  extraVolumeMounts: []

# It holds nothing that the publishers cannot write again, so it has one pod and no disk.
redis:
  enabled: true
  external:  # used when enabled is false
    url: ""  # redis://host:6379/0 or rediss://..., without the password
    passwordSecret: {name: "", key: redis-password}
  image:
    repository: redis
    tag: 7.2-alpine
    pullPolicy: IfNotPresent
  port: 6379
  memoryMi: 1024  # the limit; Redis refuses writes at three quarters of it
  podSecurityContext:
    runAsUser: 999
    runAsGroup: 999
  priorityClassName: ""
  nodeSelector: {}
  tolerations: []
  affinity: {}
  podAnnotations: {}
  podLabels: {}

auth:
  # Whether clients need a key. auto: once an Ingress, an HTTPRoute or the Service's type exposes the router,
  # or existing replicas demand one.
  requireKey: auto
  # A Secret whose tenants.yaml lists tenants and their keys. The routers reread it as it changes.
  tenantsSecret: ""
  # In place of the generated Secret: one with api-key, admin-key, replica-key, redis-password and
  # salt-secret. Set it if a tool renders the chart without the cluster, as Argo CD does.
  existingSecret: ""

huggingFace:  # for gated models: the replicas fetch the weights, and the routers the tokenizer
  token: ""
  tokenSecret: {name: "", key: token}

service:
  type: ClusterIP
  port: 8000
  annotations: {}

ingress:
  enabled: false
  className: ""
  hosts: []  # default: any
  tls: []
  timeoutSeconds: 3600
  annotations: {}  # on top of those that make ingress-nginx fit for streams

httpRoute:
  enabled: false
  parentRefs:
    - name: gateway
  hostnames: []
  timeoutSeconds: 3600
  annotations: {}

monitoring:
  serviceMonitor: false  # the routers' metrics; alerts and autoscaling turn it on, unless `selector` is set
  podMonitor: false  # vLLM's own; name Prometheus in networkPolicy.replicasFrom
  alerts: false  # a PrometheusRule
  dashboard: false  # a ConfigMap for Grafana's sidecar
  interval: 15s
  labels: {}  # those by which your Prometheus picks monitors and rules
  selector: ""  # PromQL matchers for the routers' series, if you scrape them another way: job="routers"

autoscaling:
  enabled: false
  kind: keda  # or hpa, through an external metrics adapter
  prometheusUrl: http://prometheus-operated.monitoring.svc:9090  # for KEDA
  behavior:  # a replica is slow to start and its cache is dear, so they go slowly
    scaleDown:
      stabilizationWindowSeconds: 600
      policies:
        - {type: Pods, value: 1, periodSeconds: 300}

networkPolicy:
  enabled: true
  # Lists of NetworkPolicy peers.
  clientsFrom: []  # default: anyone
  adminFrom: []  # default: anyone; all but metrics and probes need the admin key
  replicasFrom: []  # besides the routers

disruptionBudgets: true

serviceAccount:
  create: true
  name: ""
  annotations: {}
rbac:
  create: true

ipv6: false  # whether a pod's first address is IPv6
listenAddress: ""  # default: all addresses. $(POD_IP) is the pod's own, which rules out port-forward
