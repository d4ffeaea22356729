{{- if .Values.autoscaling.enabled }}
{{- $scaling := .Values.autoscaling }}
{{- range $name, $pool := include "kvroute.pools" . | fromYaml }}
{{- $deployment := printf "%s-%s" (include "kvroute.fullname" $) $name }}
{{- /* Every router gives the figure for the whole fleet, so they must not be added up. */}}
{{- $query := printf "max(kvroute_desired_replicas{%s,model=%q})" (include "kvroute.series" $) $pool.servedName }}
---
{{- if eq $scaling.kind "keda" }}
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata: {{ include "kvroute.metadata" (list $ $name "replica") | nindent 2 }}
spec:
  scaleTargetRef: {name: {{ $deployment }}}
  minReplicaCount: {{ $pool.minReplicas }}
  maxReplicaCount: {{ $pool.maxReplicas }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior: {{ toYaml $scaling.behavior | nindent 8 }}
  triggers:
    - type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: {{ $scaling.prometheusUrl | quote }}
        query: {{ $query | quote }}
        threshold: "1"
        # A missing figure must leave the fleet as it is, and not read as zero.
        ignoreNullValues: "false"
{{- else }}
# An HPA selects by Kubernetes labels, which cannot hold the slash in a model's name.
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{ include "kvroute.monitorMetadata" (list $ (printf "%s-scaling" $name) "replica") | nindent 2 }}
spec:
  groups:
    - name: {{ $deployment }}
      rules:
        - record: deployment:kvroute_desired_replicas:max
          expr: {{ $query | quote }}
          labels: {namespace: {{ $.Release.Namespace | quote }}, deployment: {{ $deployment }}}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {{ include "kvroute.metadata" (list $ $name "replica") | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ $deployment }}}
  minReplicas: {{ $pool.minReplicas }}
  maxReplicas: {{ $pool.maxReplicas }}
  behavior: {{ toYaml $scaling.behavior | nindent 4 }}
  metrics:
    - type: External
      external:
        metric:
          name: deployment:kvroute_desired_replicas:max
          selector:
            matchLabels: {deployment: {{ $deployment }}}
        target: {type: AverageValue, averageValue: "1"}
{{- end }}
{{- end }}
{{- end }}
