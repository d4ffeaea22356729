{{- define "kvroute.monitorMetadata" -}}
{{- $metadata := include "kvroute.metadata" . | fromYaml -}}
{{- $_ := mergeOverwrite $metadata.labels (first .).Values.monitoring.labels -}}
{{ toYaml $metadata }}
{{- end }}

{{- $monitoring := .Values.monitoring }}
{{- $wanted := or $monitoring.alerts .Values.autoscaling.enabled }}
{{- if or $monitoring.serviceMonitor (and $wanted (not $monitoring.selector)) }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata: {{ include "kvroute.monitorMetadata" (list . "" "router") | nindent 2 }}
spec:
  selector:
    matchLabels: {{ include "kvroute.selector" (list . "admin") | nindent 6 }}
  endpoints:
    - {port: admin, path: /metrics, interval: {{ $monitoring.interval }}}
{{- end }}
{{- if and $monitoring.podMonitor .Values.vllm.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {{ include "kvroute.monitorMetadata" (list . "replicas" "replica") | nindent 2 }}
spec:
  selector:
    matchLabels: {{ include "kvroute.selector" (list . "replica") | nindent 6 }}
  podMetricsEndpoints:
    - {port: http, path: /metrics, interval: {{ $monitoring.interval }}}
{{- end }}
{{- if $monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{ include "kvroute.monitorMetadata" (list . "alerts" "router") | nindent 2 }}
{{- $alerts := .Files.Get "files/alerts.yaml" | replace `job="kvroute"` (include "kvroute.series" .) }}
spec: {{ fromYaml $alerts | toYaml | nindent 2 }}
{{- end }}
{{- if $monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "kvroute.metadata" (list . "dashboard" "router") | nindent 2 }}
    grafana_dashboard: "1"
data:
  kvroute.json: {{ .Files.Get "files/dashboard.json" | fromJson | toJson | quote }}
{{- end }}
