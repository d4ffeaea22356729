{{- /* Refuses values that are each valid but cannot work together. It renders nothing. */ -}}
{{- $existing := .Values.existing -}}
{{- if .Values.vllm.enabled -}}
  {{- if $existing.selector -}}
    {{- fail "existing.selector needs vllm.enabled=false: the routers watch one set of pods" -}}
  {{- end -}}
  {{- if $existing.keySecret.name -}}
    {{- fail "existing.keySecret needs vllm.enabled=false: the routers send all replicas one key" -}}
  {{- end -}}
  {{- if not (or .Values.redis.enabled .Values.redis.external.url) -}}
    {{- fail "redis.enabled=false needs redis.external.url: the replicas' cache events reach the routers through Redis" -}}
  {{- end -}}
{{- else -}}
  {{- if not (or $existing.selector $existing.urls $existing.dns) -}}
    {{- fail "vllm.enabled=false needs existing.selector, existing.urls or existing.dns" -}}
  {{- end -}}
  {{- if or .Values.models .Values.autoscaling.enabled -}}
    {{- fail "models and autoscaling need vllm.enabled=true" -}}
  {{- end -}}
{{- end -}}
{{- if and (or $existing.isolate $existing.namespace $existing.port) (not $existing.selector) -}}
  {{- fail "existing.isolate, existing.namespace and existing.port need existing.selector" -}}
{{- end -}}
{{- if and .Values.redis.enabled .Values.redis.external.url -}}
  {{- fail "redis.external.url needs redis.enabled=false" -}}
{{- end -}}
{{- if regexMatch "^[^@]*//[^@]*:[^@]*@|[?&]password=" .Values.redis.external.url -}}
  {{- fail "redis.external.url would show its password to anyone who can list pods; use redis.external.passwordSecret" -}}
{{- end -}}
{{- if and .Values.monitoring.podMonitor .Values.networkPolicy.enabled (not .Values.networkPolicy.replicasFrom) -}}
  {{- fail "monitoring.podMonitor needs Prometheus in networkPolicy.replicasFrom: vLLM serves metrics on its inference port" -}}
{{- end -}}

{{- $scaled := dict -}}
{{- range $pool := include "kvroute.pools" . | fromYaml -}}
  {{- with include "kvroute.given" (list $pool "model|served-model-name|host|port|uds|api-key|kv-events-config") -}}
    {{- fail (printf "%s.extraArgs cannot hold %s, which the chart sets" $pool.path (splitList "=" . | first)) -}}
  {{- end -}}
  {{- if include "kvroute.given" (list $pool "dp|data-parallel-size") -}}
    {{- fail (printf "%s.extraArgs cannot ask for data parallelism, whose events need open TCP sockets; raise %s.replicas" $pool.path $pool.path) -}}
  {{- end -}}
  {{- if $.Values.autoscaling.enabled -}}
    {{- if gt (int $pool.minReplicas) (int $pool.maxReplicas) -}}
      {{- fail (printf "%s.minReplicas is above maxReplicas" $pool.path) -}}
    {{- end -}}
    {{- with get $scaled $pool.servedName -}}
      {{- fail (printf "%s and %s both serve %s, and autoscaling has one figure for each model" . $pool.path $pool.servedName) -}}
    {{- end -}}
    {{- $_ := set $scaled $pool.servedName $pool.path -}}
  {{- end -}}
{{- end -}}
