{{/* Short enough that KEDA's HPA for the longest pool name still fits in 63 characters. */}}
{{- define "kvroute.fullname" -}}
{{- $name := contains "kvroute" .Release.Name | ternary .Release.Name (printf "%s-kvroute" .Release.Name) -}}
{{- $name = .Values.fullnameOverride | default $name | replace "." "-" -}}
{{- if gt (len $name) 36 -}}
{{ trunc 30 $name | trimSuffix "-" }}-{{ sha256sum $name | trunc 5 }}
{{- else -}}
{{ $name }}
{{- end -}}
{{- end }}

{{/* These two take (list $ COMPONENT). */}}
{{- define "kvroute.selector" -}}
app.kubernetes.io/name: kvroute
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "kvroute.labels" -}}
{{- $ := first . -}}
{{ include "kvroute.selector" . }}
app.kubernetes.io/version: {{ $.Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ $.Release.Service }}
helm.sh/chart: {{ printf "%s-%s" $.Chart.Name $.Chart.Version | replace "+" "_" }}
{{- end }}

{{/* (list $ NAME_SUFFIX COMPONENT) */}}
{{- define "kvroute.metadata" -}}
{{- $ := first . -}}
name: {{ include "kvroute.fullname" $ }}{{ with index . 1 }}-{{ . }}{{ end }}
namespace: {{ $.Release.Namespace | quote }}
labels:
  {{- include "kvroute.labels" (list $ (last .)) | nindent 2 }}
{{- end }}

{{- define "kvroute.serviceAccount" -}}
{{ .Values.serviceAccount.name | default (include "kvroute.fullname" .) }}
{{- end }}

{{- define "kvroute.secret" -}}
{{ .Values.auth.existingSecret | default (include "kvroute.fullname" .) }}
{{- end }}

{{- define "kvroute.listenAddress" -}}
{{ .Values.listenAddress | default (.Values.ipv6 | ternary "::" "0.0.0.0") }}
{{- end }}

{{/* The namespace whose pods the routers watch; empty if they watch none. */}}
{{- define "kvroute.watched" -}}
{{- if .Values.vllm.enabled -}}
{{ .Release.Namespace }}
{{- else if .Values.existing.selector -}}
{{ .Values.existing.namespace | default .Release.Namespace }}
{{- end -}}
{{- end }}

{{/* Not empty if clients need a key. */}}
{{- define "kvroute.needsKey" -}}
{{- $exposed := or .Values.ingress.enabled .Values.httpRoute.enabled (ne .Values.service.type "ClusterIP") -}}
{{- /* The routers hold the key of replicas that demand one, and must not open them to everyone. */ -}}
{{- $exposed = or $exposed .Values.existing.keySecret.name -}}
{{- $wish := toString .Values.auth.requireKey -}}
{{- if or .Values.auth.tenantsSecret (eq $wish "true") (and (eq $wish "auto") $exposed) }}yes{{ end -}}
{{- end }}

{{/* PromQL matchers for this release's routers. A ServiceMonitor names the job after the Service. */}}
{{- define "kvroute.series" -}}
{{- $ours := printf `namespace="%s",job="%s-admin"` .Release.Namespace (include "kvroute.fullname" .) -}}
{{ .Values.monitoring.selector | default $ours }}
{{- end }}
