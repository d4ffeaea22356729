apiVersion: v1
kind: Service
metadata:
  {{- include "kvroute.metadata" (list . "" "router") | nindent 2 }}
  {{- with .Values.service.annotations }}
  annotations: {{ toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  selector: {{ include "kvroute.selector" (list . "router") | nindent 4 }}
  ports:
    - {name: http, port: {{ .Values.service.port }}, targetPort: http, appProtocol: http}
---
# Apart from the other, so that a load balancer never exposes it.
apiVersion: v1
kind: Service
metadata: {{ include "kvroute.metadata" (list . "admin" "admin") | nindent 2 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{ include "kvroute.selector" (list . "router") | nindent 4 }}
  ports:
    - {name: admin, port: {{ .Values.router.adminPort }}, targetPort: admin, appProtocol: http}
