{{- if .Values.redis.enabled }}
{{- $redis := .Values.redis }}
{{- $selector := include "kvroute.selector" (list . "redis") }}
apiVersion: apps/v1
kind: Deployment
metadata: {{ include "kvroute.metadata" (list . "redis" "redis") | nindent 2 }}
spec:
  replicas: 1
  # Two at once would each hear half of the fleet.
  strategy: {type: Recreate}
  selector:
    matchLabels: {{ $selector | nindent 6 }}
  template:
    metadata: {{ include "kvroute.podMetadata" (list $redis $selector) | nindent 6 }}
    spec:
      {{- include "kvroute.podSpec" (list . $redis) | nindent 6 }}
      automountServiceAccountToken: false
      containers:
        - name: redis
          {{- include "kvroute.container" (list . $redis.image true) | nindent 10 }}
          command: [redis-server]
          args: [
            --bind, "{{ include "kvroute.listenAddress" . }}", --port, "{{ $redis.port }}",
            --requirepass, $(REDIS_PASSWORD), --save, "",
            --maxmemory, {{ div (mul $redis.memoryMi 3) 4 }}mb,
          ]
          {{- $password := include "kvroute.fromSecret" (list . "redis-password") | fromYaml }}
          {{- include "kvroute.env" (list (dict "REDIS_PASSWORD" $password)) | nindent 10 }}
          ports:
            - {name: redis, containerPort: {{ $redis.port }}}
          readinessProbe:
            tcpSocket: {port: redis}
            periodSeconds: 2
          livenessProbe:
            tcpSocket: {port: redis}
            failureThreshold: 6
          resources:
            requests: {cpu: 100m, memory: {{ div $redis.memoryMi 4 }}Mi}
            limits: {memory: {{ $redis.memoryMi }}Mi}
---
apiVersion: v1
kind: Service
metadata: {{ include "kvroute.metadata" (list . "redis" "redis") | nindent 2 }}
spec:
  selector: {{ $selector | nindent 4 }}
  ports:
    - {name: redis, port: {{ $redis.port }}, targetPort: redis}
{{- end }}
