{{- define "kvroute.routerEnv" -}}
{{ include "kvroute.hubEnv" . }}
{{ include "kvroute.redisEnv" . }}
KVROUTE_ADMIN_KEY: {{ include "kvroute.fromSecret" (list . "admin-key") }}
{{- if include "kvroute.needsKey" . }}
KVROUTE_API_KEY: {{ include "kvroute.fromSecret" (list . "api-key") }}
{{- end }}
{{- if .Values.auth.tenantsSecret }}
KVROUTE_SALT_SECRET: {{ include "kvroute.fromSecret" (list . "salt-secret") }}
{{- end }}
{{- if .Values.vllm.enabled }}
KVROUTE_WORKER_API_KEY: {{ include "kvroute.fromSecret" (list . "replica-key") }}
{{- else if .Values.existing.keySecret.name }}
KVROUTE_WORKER_API_KEY: {secretKeyRef: {{ toJson .Values.existing.keySecret }}}
{{- end }}
{{- end }}

{{- $router := .Values.router }}
{{- $selector := include "kvroute.selector" (list . "router") }}
{{- $watched := include "kvroute.watched" . }}
apiVersion: apps/v1
kind: Deployment
metadata: {{ include "kvroute.metadata" (list . "router" "router") | nindent 2 }}
spec:
  replicas: {{ $router.replicas }}
  # A router is ready only once a replica is.
  progressDeadlineSeconds: {{ add .Values.vllm.startupSeconds 600 }}
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {{ $selector | nindent 6 }}
  template:
    metadata: {{ include "kvroute.podMetadata" (list $router $selector) | nindent 6 }}
    spec:
      {{- include "kvroute.podSpec" (list . $router) | nindent 6 }}
      {{- include "kvroute.spread" (list $router $selector) | nindent 6 }}
      serviceAccountName: {{ include "kvroute.serviceAccount" . }}
      automountServiceAccountToken: {{ not (empty $watched) }}
      terminationGracePeriodSeconds: {{ add $router.noticeSeconds $router.drainSeconds 10 }}
      containers:
        - name: router
          {{- include "kvroute.container" (list . .Values.image true) | nindent 10 }}
          command: [kvroute, serve]
          args:
            - "--host={{ include "kvroute.listenAddress" . }}"
            - --port={{ $router.port }}
            - "--admin-host={{ include "kvroute.listenAddress" . }}"
            - --admin-port={{ $router.adminPort }}
            - --policy={{ $router.policy }}
            - --max-hold-secs={{ $router.maxHoldSeconds }}
            - --log-level={{ $router.logLevel }}
            - --shutdown-delay-secs={{ $router.noticeSeconds }}
            - --shutdown-grace-period-secs={{ $router.drainSeconds }}
            - --record-folder=/tmp
            {{- with include "kvroute.tokenArgs" . | trim }}{{ . | nindent 12 }}{{ end }}
            {{- if $watched }}
            - --service-discovery
            - --service-discovery-namespace={{ $watched }}
            {{- range $key, $value := .Values.existing.selector | default (include "kvroute.selector" (list . "replica") | fromYaml) }}
            - {{ printf "--selector=%s=%s" $key $value | quote }}
            {{- end }}
            {{- end }}
            {{- with .Values.existing.port }}
            - --service-discovery-port={{ . }}
            {{- end }}
            {{- range .Values.existing.urls }}
            - {{ printf "--worker-urls=%s" . | quote }}
            {{- end }}
            {{- range .Values.existing.dns }}
            - {{ printf "--service-discovery-dns=%s" . | quote }}
            {{- end }}
            {{- if .Values.autoscaling.enabled }}
            - --annotate-deletion-cost
            {{- end }}
            {{- if .Values.auth.tenantsSecret }}
            - --tenants-file=/tenants/tenants.yaml
            {{- end }}
            {{- range $router.extraArgs }}
            - {{ include "kvroute.text" . | quote }}
            {{- end }}
          {{- include "kvroute.env" (list (include "kvroute.routerEnv" . | fromYaml) $router.env) | nindent 10 }}
          ports:
            - {name: http, containerPort: {{ $router.port }}}
            - {name: admin, containerPort: {{ $router.adminPort }}}
          # On the admin port, which stays open while the router drains and when clients fill the other.
          startupProbe:
            httpGet: {path: /liveness, port: admin}
            periodSeconds: 1
            failureThreshold: 120
          readinessProbe:
            httpGet: {path: /readiness, port: admin}
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /liveness, port: admin}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
            terminationGracePeriodSeconds: 15
          resources: {{ toYaml $router.resources | nindent 12 }}
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: tmp, mountPath: /tmp}
            {{- if .Values.auth.tenantsSecret }}
            - {name: tenants, mountPath: /tenants, readOnly: true}
            {{- end }}
            {{- with $router.extraVolumeMounts }}{{ toYaml . | nindent 12 }}{{ end }}
      volumes:
        - {name: cache, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
        {{- with .Values.auth.tenantsSecret }}
        - {name: tenants, secret: {secretName: {{ quote . }}}}
        {{- end }}
        {{- with $router.extraVolumes }}{{ toYaml . | nindent 8 }}{{ end }}
