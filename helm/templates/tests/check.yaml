apiVersion: v1
kind: Pod
metadata:
  {{- include "kvroute.metadata" (list . "test" "test") | nindent 2 }}
  annotations:
    helm.sh/hook: test
    # Kept afterwards, for `helm test --logs`.
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  {{- include "kvroute.podSpec" (list . .Values.router) | nindent 2 }}
  automountServiceAccountToken: false
  restartPolicy: Never
  containers:
    - name: check
      {{- include "kvroute.container" (list . .Values.image true) | nindent 6 }}
      command:
        - python3
        - -c
        - | {{- .Files.Get "files/check.py" | trim | nindent 10 }}
      args:
        - http://{{ include "kvroute.fullname" . }}.{{ .Release.Namespace }}.svc:{{ .Values.service.port }}
        {{- range include "kvroute.pools" . | fromYaml }}
        {{- if or .replicas $.Values.autoscaling.enabled }}
        - {{ .servedName | quote }}
        {{- end }}
        {{- end }}
      {{- if include "kvroute.needsKey" . }}
      env:
        - name: API_KEY
          valueFrom: {{ include "kvroute.fromSecret" (list . "api-key") }}
      {{- end }}
      resources:
        requests: {cpu: 50m, memory: 64Mi}
        limits: {memory: 256Mi}
