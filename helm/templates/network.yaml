{{- $policy := .Values.networkPolicy }}
{{- $routers := include "kvroute.selector" (list . "router") }}
{{- $replicas := include "kvroute.selector" (list . "replica") }}
{{- if $policy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{ include "kvroute.metadata" (list . "router" "router") | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{ $routers | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: http}]
      {{- with $policy.clientsFrom }}
      from:
        - podSelector:
            matchLabels: {{ include "kvroute.selector" (list $ "test") | nindent 14 }}
        {{- toYaml . | nindent 8 }}
      {{- end }}
    - ports: [{port: admin}]
      {{- with $policy.adminFrom }}
      from: {{ toYaml . | nindent 8 }}
      {{- end }}
{{- if .Values.vllm.enabled }}
---
# vLLM's key covers only some of its paths, and its other sockets have none.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{ include "kvroute.metadata" (list . "replicas" "replica") | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{ $replicas | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: http}]
      from:
        - podSelector:
            matchLabels: {{ $routers | nindent 14 }}
        {{- with $policy.replicasFrom }}{{ toYaml . | nindent 8 }}{{ end }}
{{- end }}
{{- if .Values.redis.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{ include "kvroute.metadata" (list . "redis" "redis") | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{ include "kvroute.selector" (list . "redis") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: redis}]
      from:
        - podSelector:
            matchLabels: {{ $routers | nindent 14 }}
        - podSelector:
            matchLabels: {{ $replicas | nindent 14 }}
{{- end }}
{{- end }}
{{- if .Values.existing.isolate }}
---
# All ports, since the routers subscribe to these pods' event sockets themselves.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "kvroute.fullname" . }}-{{ .Release.Namespace }}-existing
  namespace: {{ include "kvroute.watched" . | quote }}
  labels: {{ include "kvroute.labels" (list . "replica") | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{ toYaml .Values.existing.selector | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: {{ .Release.Namespace | quote }}}
          podSelector:
            matchLabels: {{ $routers | nindent 14 }}
        {{- with $policy.replicasFrom }}{{ toYaml . | nindent 8 }}{{ end }}
{{- end }}
