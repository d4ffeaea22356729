{{/* What every pod has: (list $ ITS_VALUES). */}}
{{- define "kvroute.podSpec" -}}
{{- $ := first . -}}
{{- $values := last . -}}
# A Service named kvroute or vllm would otherwise set KVROUTE_PORT or VLLM_PORT, to a URL.
enableServiceLinks: false
{{- $safe := dict "runAsNonRoot" true "seccompProfile" (dict "type" "RuntimeDefault") }}
securityContext: {{ mergeOverwrite $safe ($values.podSecurityContext | default dict) | toYaml | nindent 2 }}
{{- with $.Values.imagePullSecrets }}
imagePullSecrets: {{ toYaml . | nindent 2 }}
{{- end }}
{{- range $key := list "runtimeClassName" "priorityClassName" "nodeSelector" "tolerations" "affinity" }}
{{- with get $values $key }}
{{ $key }}: {{ toYaml . | nindent 2 }}
{{- end }}
{{- end }}
{{- end }}

{{/* (list ITS_VALUES SELECTOR_LABELS) */}}
{{- define "kvroute.podMetadata" -}}
labels: {{ merge (fromYaml (last .)) ((first .).podLabels | default dict) | toYaml | nindent 2 }}
{{- with (first .).podAnnotations }}
annotations: {{ toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{/* (list ITS_VALUES SELECTOR_LABELS) */}}
{{- define "kvroute.spread" -}}
topologySpreadConstraints:
{{- with (first .).topologySpreadConstraints }}
  {{- toYaml . | nindent 2 }}
{{- else }}
  {{- range list "kubernetes.io/hostname" "topology.kubernetes.io/zone" }}
  - topologyKey: {{ . }}
    maxSkew: 1
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels: {{ last $ | nindent 8 }}
  {{- end }}
{{- end }}
{{- end }}

{{/* (list $ IMAGE_VALUES READ_ONLY) */}}
{{- define "kvroute.container" -}}
{{- $image := index . 1 -}}
image: "{{ $image.repository }}:{{ $image.tag | default (first .).Chart.AppVersion }}"
imagePullPolicy: {{ $image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: {{ last . }}
  capabilities:
    drop: [ALL]
{{- end }}

{{/* Maps of variables, later ones winning, as a container's env. A value is text, or what valueFrom takes. */}}
{{- define "kvroute.env" -}}
{{- $all := dict -}}
{{- range . }}{{ range $name, $value := . }}{{ $_ := set $all $name $value }}{{ end }}{{ end -}}
env:
  - name: POD_IP
    valueFrom:
      fieldRef: {fieldPath: status.podIP}
  {{- range $name, $value := $all }}
  - name: {{ $name | quote }}
    {{- if kindIs "map" $value }}
    valueFrom: {{ toYaml $value | nindent 6 }}
    {{- else }}
    value: {{ include "kvroute.text" $value | quote }}
    {{- end }}
  {{- end }}
{{- end }}

{{/* A number in a values file is a float, which would print as 1e+06. */}}
{{- define "kvroute.text" -}}
{{ kindIs "string" . | ternary . (toJson .) }}
{{- end }}

{{/* (list $ KEY) */}}
{{- define "kvroute.fromSecret" -}}
{secretKeyRef: {name: {{ include "kvroute.secret" (first .) | quote }}, key: {{ last . }}}}
{{- end }}

{{- define "kvroute.redisEnv" -}}
{{- if .Values.redis.enabled -}}
KVROUTE_REDIS_URL: redis://{{ include "kvroute.fullname" . }}-redis.{{ .Release.Namespace }}.svc:{{ .Values.redis.port }}/0
KVROUTE_REDIS_PASSWORD: {{ include "kvroute.fromSecret" (list . "redis-password") }}
{{- else if .Values.redis.external.url -}}
KVROUTE_REDIS_URL: {{ .Values.redis.external.url | quote }}
{{- if .Values.redis.external.passwordSecret.name }}
KVROUTE_REDIS_PASSWORD: {secretKeyRef: {{ toJson .Values.redis.external.passwordSecret }}}
{{- end }}
{{- end }}
{{- end }}

{{- define "kvroute.hubEnv" -}}
HF_HOME: /cache/huggingface
HF_HUB_DISABLE_TELEMETRY: "1"
{{- if .Values.huggingFace.tokenSecret.name }}
HF_TOKEN: {secretKeyRef: {{ toJson .Values.huggingFace.tokenSecret }}}
{{- else if .Values.huggingFace.token }}
HF_TOKEN: {secretKeyRef: {name: {{ include "kvroute.fullname" . }}-hugging-face, key: token}}
{{- end }}
{{- end }}
