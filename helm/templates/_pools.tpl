{{/* Each Deployment of replicas by name, with its values complete. */}}
{{- define "kvroute.pools" -}}
{{- $pools := dict -}}
{{- if .Values.vllm.enabled -}}
{{- range $name, $own := .Values.models | default (dict "vllm" dict) -}}
{{- $pool := mergeOverwrite (deepCopy $.Values.vllm) (deepCopy $own) -}}
{{- /* A volume has one source, so it is replaced and not merged. */ -}}
{{- if hasKey $own "cacheVolume" }}{{ $_ := set $pool "cacheVolume" $own.cacheVolume }}{{ end -}}
{{- $_ := set $pool "servedName" ($own.servedName | default (ternary "" $pool.servedName (hasKey $own "model")) | default $pool.model) -}}
{{- $_ := set $pool "path" ($.Values.models | empty | ternary "vllm" (printf "models.%s" $name)) -}}
{{- if $pool.enabled }}{{ $_ := set $pools $name $pool }}{{ end -}}
{{- end -}}
{{- end -}}
{{ toYaml $pools }}
{{- end }}

{{/* (list $ POOL_NAME) */}}
{{- define "kvroute.poolSelector" -}}
{{ include "kvroute.selector" (list (first .) "replica") }}
kvroute/pool: {{ last . | quote }}
{{- end }}

{{/* The first of a pool's extraArgs that is one of these flags: (list POOL "flag|flag"). */}}
{{- define "kvroute.given" -}}
{{- $pattern := printf "^--?(%s)([=.]|$)" (last .) -}}
{{- $found := list -}}
{{- range (first .).extraArgs -}}
{{- if regexMatch $pattern (toString . | replace "_" "-") }}{{ $found = append $found . }}{{ end -}}
{{- end -}}
{{ first $found | default "" }}
{{- end }}

{{/* The last value that a pool's extraArgs give a flag: (list POOL "--flag"). */}}
{{- define "kvroute.valueOf" -}}
{{- $found := "" -}}
{{- $before := "" -}}
{{- range (first .).extraArgs -}}
{{- $word := include "kvroute.text" . | splitn "=" 2 -}}
{{- if eq $before (last $) }}{{ $found = include "kvroute.text" . }}{{ end -}}
{{- $before = replace "_" "-" $word._0 -}}
{{- if and $word._1 (eq $before (last $)) }}{{ $found = $word._1 }}{{ $before = "" }}{{ end -}}
{{- end -}}
{{ $found }}
{{- end }}

{{/* vLLM's flags that change a prompt's tokens, for the routers. Theirs have the same names. */}}
{{- define "kvroute.tokenArgs" -}}
{{- $pools := include "kvroute.pools" . | fromYaml -}}
{{- range $pool := $pools }}
{{- with include "kvroute.valueOf" (list $pool "--tokenizer") }}
- {{ printf "--tokenizer=%s=%s" $pool.servedName . | quote }}
{{- end }}
{{- end }}
{{- range $flag := list "--chat-template" "--chat-template-content-format" "--default-chat-template-kwargs" }}
{{- $values := list }}
{{- range $pools }}{{ $values = append $values (include "kvroute.valueOf" (list . $flag)) | uniq }}{{ end }}
{{- /* Each holds for all models. A template's file is in vLLM's container, and not in the routers'. */}}
{{- if and (eq (len $values) 1) (first $values) (or (ne $flag "--chat-template") (contains "{" (first $values))) }}
- {{ printf "%s=%s" $flag (first $values) | quote }}
{{- end }}
{{- end }}
{{- end }}

{{/*
A pool's memory, in GiB. vLLM touches its whole offloaded cache at start-up. That lies in /dev/shm,
which counts toward the container's limit, so both must have room for it beside the engine's own needs.
*/}}
{{- define "kvroute.memory" -}}
{{- $engine := mul 12 .gpus -}}
{{- $ownConnector := include "kvroute.given" (list . "kv-transfer-config|kv-offloading-size|kv-offloading-backend|no-enable-prefix-caching") -}}
{{- $refused := toJson .env | replace " " "" | contains "expandable_segments:True" -}}
{{- $offloaded := 0 -}}
{{- if and .offloading.enabled .gpus (not $ownConnector) (not $refused) -}}
{{- $room := sub .memoryGi $engine -}}
{{- $offloaded = int .offloading.sizeGi | default (min (div .memoryGi 2) $room) -}}
{{- if or (gt $offloaded $room) (lt $offloaded 1) -}}
{{- fail (printf "%s.memoryGi is %v, but the engine needs %d GiB beside the offloaded cache: raise it to %d, or shrink or disable %s.offloading" .path .memoryGi $engine (add $engine (max $offloaded 1)) .path) -}}
{{- end -}}
{{- end -}}
offloaded: {{ $offloaded }}
{{- /* We cannot tell what the user's own connector takes. */}}
shared: {{ $ownConnector | empty | ternary (add $offloaded (max 1 (mul 2 .gpus))) .memoryGi }}
{{- end }}

{{/* The arguments of `vllm serve`: (list $ POOL). */}}
{{- define "kvroute.vllmArgs" -}}
{{- $ := first . -}}
{{- $pool := last . -}}
{{- $events := dict "enable_kv_cache_events" true "publisher" "zmq" "endpoint" "ipc:///events/stream" "replay_endpoint" "ipc:///events/replay" -}}
- {{ $pool.model | quote }}
- {{ printf "--served-model-name=%s" $pool.servedName | quote }}
- "--host={{ include "kvroute.listenAddress" $ }}"
- --port={{ $pool.port }}
- --enable-prefix-caching
- --enable-prompt-tokens-details
- --enable-server-load-tracking  # what the preStop hook waits on
- --shutdown-timeout=20  # for a request that came after it
- --disable-uvicorn-access-log
- {{ printf "--kv-events-config=%s" (toJson $events) | squote }}
{{- if and $pool.maxSequences (not (include "kvroute.given" (list $pool "max-num-seqs"))) }}
- --max-num-seqs={{ $pool.maxSequences }}
{{- end }}
{{- if and (gt (int $pool.gpus) 1) (not (include "kvroute.given" (list $pool "tp|pp|tensor-parallel(-size)?|pipeline-parallel(-size)?"))) }}
- --tensor-parallel-size={{ $pool.gpus }}
{{- end }}
{{- with (include "kvroute.memory" $pool | fromYaml).offloaded }}
{{- $sizes := dict "cpu_bytes_to_use" (mul . 1073741824) "self_describing_kv_events" true }}
{{- $connector := dict "kv_connector" "OffloadingConnector" "kv_role" "kv_both" "kv_connector_extra_config" $sizes }}
- {{ printf "--kv-transfer-config=%s" (toJson $connector) | squote }}
{{- end }}
{{- range $pool.extraArgs }}
- {{ include "kvroute.text" . | quote }}
{{- end }}
{{- end }}
