{{- if .Values.serviceAccount.create }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "kvroute.serviceAccount" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ include "kvroute.labels" (list . "router") | nindent 4 }}
  {{- with .Values.serviceAccount.annotations }}
  annotations: {{ toYaml . | nindent 4 }}
  {{- end }}
{{- end }}
{{- $watched := include "kvroute.watched" . }}
{{- if and .Values.rbac.create $watched }}
{{- /* In another namespace, a release of the same name may have its own. */}}
{{- $name := printf "%s-%s" (include "kvroute.fullname" .) .Release.Namespace }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}
  namespace: {{ $watched | quote }}
  labels: {{ include "kvroute.labels" (list . "router") | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [pods]
    {{- /* `patch` is for the deletion cost, which tells a scale-down whose cache is worth least. */}}
    verbs: [list, watch{{ if .Values.autoscaling.enabled }}, patch{{ end }}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}
  namespace: {{ $watched | quote }}
  labels: {{ include "kvroute.labels" (list . "router") | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - kind: ServiceAccount
    name: {{ include "kvroute.serviceAccount" . }}
    namespace: {{ .Release.Namespace | quote }}
{{- end }}
