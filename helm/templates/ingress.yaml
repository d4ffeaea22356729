{{- define "kvroute.nginx" -}}
nginx.ingress.kubernetes.io/proxy-buffering: "off"
nginx.ingress.kubernetes.io/proxy-request-buffering: "off"
nginx.ingress.kubernetes.io/proxy-body-size: 128m
nginx.ingress.kubernetes.io/proxy-read-timeout: "{{ .timeoutSeconds }}"
nginx.ingress.kubernetes.io/proxy-send-timeout: "{{ .timeoutSeconds }}"
{{- end }}

{{- with .Values.ingress }}
{{- if .enabled }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "kvroute.metadata" (list $ "" "router") | nindent 2 }}
  annotations: {{ mergeOverwrite (include "kvroute.nginx" . | fromYaml) .annotations | toYaml | nindent 4 }}
spec:
  {{- with .className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- with .tls }}
  tls: {{ toYaml . | nindent 4 }}
  {{- end }}
  rules:
    {{- range .hosts | default (list "") }}
    - http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service:
                name: {{ include "kvroute.fullname" $ }}
                port: {name: http}
      {{- with . }}
      host: {{ quote . }}
      {{- end }}
    {{- end }}
{{- end }}
{{- end }}
