{{- if not .Values.auth.existingSecret }}
{{- /* Running pods hold the old values, so an upgrade must keep them. */}}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace (include "kvroute.fullname" .)).data | default dict }}
apiVersion: v1
kind: Secret
metadata: {{ include "kvroute.metadata" (list . "" "keys") | nindent 2 }}
data:
  {{- range list "api-key" "admin-key" "replica-key" "redis-password" "salt-secret" }}
  {{ . }}: {{ get $kept . | default (randAlphaNum 40 | b64enc) | quote }}
  {{- end }}
{{- end }}
{{- if and .Values.huggingFace.token (not .Values.huggingFace.tokenSecret.name) }}
---
apiVersion: v1
kind: Secret
metadata: {{ include "kvroute.metadata" (list . "hugging-face" "keys") | nindent 2 }}
data:
  token: {{ trim .Values.huggingFace.token | b64enc | quote }}
{{- end }}
