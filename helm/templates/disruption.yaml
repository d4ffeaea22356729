{{- if .Values.disruptionBudgets }}
{{- $selectors := dict "router" (include "kvroute.selector" (list . "router")) }}
{{- range $name, $pool := include "kvroute.pools" . | fromYaml }}
{{- $_ := set $selectors $name (include "kvroute.poolSelector" (list $ $name)) }}
{{- end }}
{{- range $name, $selector := $selectors }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{ include "kvroute.metadata" (list $ $name (eq $name "router" | ternary "router" "replica")) | nindent 2 }}
spec:
  maxUnavailable: 1
  # A pod that cannot start must not block a node's drain.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{ $selector | nindent 6 }}
{{- end }}
{{- end }}
