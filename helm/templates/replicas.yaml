{{- $pools := include "kvroute.pools" . | fromYaml }}
{{- if $pools }}
apiVersion: v1
kind: ConfigMap
metadata: {{ include "kvroute.metadata" (list . "vllm-lock" "replica") | nindent 2 }}
data:
  kvroute_lock.py: {{ .Files.Get "files/kvroute_lock.py" | quote }}
{{- end }}
{{- range $name, $pool := $pools }}
{{- $selector := include "kvroute.poolSelector" (list $ $name) }}
{{- $memory := include "kvroute.memory" $pool | fromYaml }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{ include "kvroute.metadata" (list $ $name "replica") | nindent 2 }}
spec:
  {{- if not $.Values.autoscaling.enabled }}
  replicas: {{ $pool.replicas }}
  {{- else }}
  {{- /* An upgrade that dropped the field would reset a running fleet to one replica. */}}
  {{- with lookup "apps/v1" "Deployment" $.Release.Namespace (printf "%s-%s" (include "kvroute.fullname" $) $name) }}
  replicas: {{ .spec.replicas }}
  {{- end }}
  {{- end }}
  # The routers take up a new replica before the next one goes.
  minReadySeconds: {{ $pool.noticeSeconds }}
  progressDeadlineSeconds: {{ add $pool.startupSeconds $pool.noticeSeconds $pool.drainSeconds 600 }}
  strategy:
    type: RollingUpdate
    rollingUpdate: {{ toYaml $pool.rollingUpdate | nindent 6 }}
  selector:
    matchLabels: {{ $selector | nindent 6 }}
  template:
    metadata: {{ include "kvroute.podMetadata" (list $pool $selector) | nindent 6 }}
    spec:
      {{- include "kvroute.podSpec" (list $ $pool) | nindent 6 }}
      {{- include "kvroute.spread" (list $pool $selector) | nindent 6 }}
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: {{ add $pool.noticeSeconds $pool.drainSeconds 30 }}
      initContainers:
        # A sidecar: it starts before vLLM's first event, and is stopped only after vLLM has drained.
        - name: publisher
          restartPolicy: Always
          {{- include "kvroute.container" (list $ $.Values.image true) | nindent 10 }}
          command: [kvroute-replica, publish]
          args:
            # The same URL that the routers make from the pod, since it names the replica in Redis.
            - --worker-url=http://{{ $.Values.ipv6 | ternary "[$(POD_IP)]" "$(POD_IP)" }}:{{ $pool.port }}
            - --kv-event-source=ipc:///events/stream
            - --kv-event-replay-source=ipc:///events/replay
          {{- include "kvroute.env" (list (include "kvroute.redisEnv" $ | fromYaml)) | nindent 10 }}
          resources: {{ toYaml $.Values.publisher.resources | nindent 12 }}
          volumeMounts:
            - {name: events, mountPath: /events}
      containers:
        - name: vllm
          {{- /* vLLM compiles kernels into several places, so its root stays writable. */}}
          {{- include "kvroute.container" (list $ $pool.image false) | nindent 10 }}
          command:
            - sh
            - -c
            - |
              {{- if $memory.offloaded }}
              # /dev/shm outlives a crashed container, and a cache left there would leave no room for the next.
              rm -f /dev/shm/vllm_offload_*
              {{- end }}
              # vLLM's key leaves /invocations open. Only its Python server takes a middleware.
              if [ -n "$VLLM_API_KEY" ] && [ "${VLLM_USE_RUST_FRONTEND:-0}" = 0 ]; then
                export PYTHONPATH="${PYTHONPATH:+$PYTHONPATH:}/middleware"
                set -- "$@" --middleware=kvroute_lock.Lock
              fi
              exec vllm serve "$@"
            - vllm
          args: {{ include "kvroute.vllmArgs" (list $ $pool) | nindent 12 }}
          {{- $env := dict "VLLM_API_KEY" (include "kvroute.fromSecret" (list $ "replica-key") | fromYaml) }}
          {{- $_ := merge $env (dict "VLLM_NO_USAGE_STATS" "1" "DO_NOT_TRACK" "1" "VLLM_HOST_IP" "127.0.0.1") }}
          {{- $_ := merge $env (dict "VLLM_CACHE_ROOT" "/cache/vllm" "HOME" "/home/vllm" "USER" "vllm") }}
          {{- include "kvroute.env" (list $env (include "kvroute.hubEnv" $ | fromYaml) $pool.env) | nindent 10 }}
          ports:
            - {name: http, containerPort: {{ $pool.port }}}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: {{ div (add $pool.startupSeconds 4) 5 }}
          # Both are patient: the routers' own checks steer around a fault within seconds.
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 6
          livenessProbe:
            exec:
              command:
                - python3
                - -c
                - | {{- $.Files.Get "files/alive.py" | trim | nindent 18 }}
                - "{{ $pool.port }}"
                - "30"
            periodSeconds: 30
            timeoutSeconds: 40
            failureThreshold: 4
            terminationGracePeriodSeconds: 15
          lifecycle:
            preStop:
              exec:
                command:
                  - python3
                  - -c
                  - | {{- $.Files.Get "files/drain.py" | trim | nindent 20 }}
                  - "{{ $pool.port }}"
                  - "{{ $pool.noticeSeconds }}"
                  - "{{ $pool.drainSeconds }}"
          resources:
            requests:
              cpu: {{ $pool.cpu | quote }}
              memory: {{ $pool.memoryGi }}Gi
            limits:
              memory: {{ $pool.memoryGi }}Gi
              {{- with $pool.gpus }}
              {{ $pool.gpuResource }}: {{ . }}
              {{- end }}
          volumeMounts:
            - {name: events, mountPath: /events}
            - {name: shared-memory, mountPath: /dev/shm}
            - {name: cache, mountPath: /cache}
            - {name: home, mountPath: /home/vllm}
            - {name: middleware, mountPath: /middleware, readOnly: true}
            {{- with $pool.extraVolumeMounts }}{{ toYaml . | nindent 12 }}{{ end }}
      volumes:
        # Events carry prompts, so their sockets are files that only this pod has.
        - name: events
          emptyDir: {medium: Memory, sizeLimit: 1Mi}
        - name: shared-memory
          emptyDir: {medium: Memory, sizeLimit: {{ $memory.shared }}Gi}
        - name: cache
          {{- $pool.cacheVolume | default (dict "emptyDir" dict) | toYaml | nindent 10 }}
        - name: home
          emptyDir: {}
        - name: middleware
          configMap: {name: {{ include "kvroute.fullname" $ }}-vllm-lock}
        {{- with $pool.extraVolumes }}{{ toYaml . | nindent 8 }}{{ end }}
{{- end }}
