{{- with .Values.httpRoute }}
{{- if .enabled }}
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  {{- include "kvroute.metadata" (list $ "" "router") | nindent 2 }}
  {{- with .annotations }}
  annotations: {{ toYaml . | nindent 4 }}
  {{- end }}
spec:
  parentRefs: {{ toYaml .parentRefs | nindent 4 }}
  {{- with .hostnames }}
  hostnames: {{ toYaml . | nindent 4 }}
  {{- end }}
  rules:
    - backendRefs:
        - {name: {{ include "kvroute.fullname" $ }}, port: {{ $.Values.service.port }}}
      # It covers the whole reply, and Envoy's default is 15 s.
      timeouts: {request: {{ .timeoutSeconds }}s}
{{- end }}
{{- end }}
