apiVersion: v2
name: kvroute
description: vLLM replicas behind cache-aware routers
type: application
version: 0.1.0
appVersion: 0.1.0
# The publisher is a native sidecar, so that it outlives vLLM.
kubeVersion: ">=1.29.0-0"
keywords: [vllm, llm, inference, router, prefix-cache]
