# Prometheus alerts for kvroute. They expect the routers' admin ports to be scraped as the job "kvroute";
# the chart puts its own matchers in that place.
groups:
  - name: kvroute
    rules:
      - alert: KvrouteNoRouter
        expr: absent(up{job="kvroute"} == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No router answers Prometheus.
          description: Check that the routers run, and that Prometheus can reach their admin port.

      - alert: KvrouteNoReplica
        # A model's series go with its last replica, so the first part looks for those that were just here.
        expr: |
          max by (namespace, job, model) (max_over_time(kvroute_replica_up{job="kvroute", model!=""}[1h]))
          unless max by (namespace, job, model) (kvroute_replica_up{job="kvroute"}) == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No replica serves {{ $labels.model }}.
          description: >-
            Read the replicas' logs; GET /workers on the admin port says why each is out of service.
            If the model was removed on purpose, this ends within an hour.

      - alert: KvrouteFleetEmpty
        expr: |
          max by (namespace, job) (up{job="kvroute"}) == 1
          unless max by (namespace, job) (kvroute_replica_up{job="kvroute"}) == 1
        for: 30m
        labels: {severity: critical}
        annotations:
          summary: The routers have had no working replica for longer than a start takes.
          description: Check that the replicas start, and that the routers' URLs or selector match them.

      - alert: KvrouteReplicaDown
        expr: min by (namespace, job, replica) (kvroute_replica_up{job="kvroute"}) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.replica }} gets no work."
          description: GET /workers on the admin port says why.

      - alert: KvrouteErrors
        expr: |
          sum by (namespace, job, model) (rate(kvroute_requests_total{job="kvroute", status=~"5.."}[5m]))
          / sum by (namespace, job, model) (rate(kvroute_requests_total{job="kvroute"}[5m])) > 0.02
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests for {{ $labels.model }} fail."
          description: The routers log each failed request with its replica and cause.

      - alert: KvrouteCutReplies
        expr: |
          sum by (namespace, job, model) (rate(kvroute_cut_replies_total{job="kvroute"}[5m]))
          / sum by (namespace, job, model) (rate(kvroute_requests_total{job="kvroute"}[5m])) > 0.01
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of replies from {{ $labels.model }} break off."
          description: Replicas are crashing, or are being stopped before they have drained.

      - alert: KvrouteRefusing
        expr: |
          sum by (namespace, job, model) (rate(kvroute_requests_total{job="kvroute", status="429"}[5m]))
          / sum by (namespace, job, model) (rate(kvroute_requests_total{job="kvroute"}[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests for {{ $labels.model }} are answered 429."
          description: If one tenant has them all, it is at its rate limit. Otherwise add replicas.

      - alert: KvrouteLongHolds
        expr: |
          histogram_quantile(0.9,
            sum by (namespace, job, model, le) (rate(kvroute_hold_seconds_bucket{job="kvroute"}[5m]))) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A tenth of requests for {{ $labels.model }} wait over 10 s in the router.
          description: The fleet is past its capacity. Add replicas, or host memory for their caches.

      - alert: KvrouteIndexWrong
        expr: |
          sum by (namespace, job, replica, cause) (increase(kvroute_index_alarms_total{job="kvroute"}[30m])) > 2
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.replica }} keeps reporting other hits than expected ({{ $labels.cause }})."
          description: Check that the routers have the replicas' tokenizer and chat template, and get all events.

      - alert: KvrouteEventsLost
        # Replicas that never had events are routed approximately by choice.
        expr: |
          min by (namespace, job, replica) (kvroute_index_exact{job="kvroute"}) == 0
          and max by (namespace, job, replica) (max_over_time(kvroute_index_exact{job="kvroute"}[1d])) == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Cache events from {{ $labels.replica }} no longer arrive.
          description: Routing goes on, less exactly. Check its publisher and Redis.

      - alert: KvrouteNoTokenizer
        expr: min by (namespace, job, model) (kvroute_exact_tokens{job="kvroute"}) == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A router has no tokenizer for {{ $labels.model }}.
          description: It matches prompts by their text. Give it a Hugging Face token, or --tokenizer.

      - alert: KvrouteRedisDown
        expr: min by (namespace, job) (kvroute_redis_up{job="kvroute"}) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A router cannot use Redis.
          description: Routing goes on, without cache events and without the other routers' load.

      - alert: KvrouteDiscoveryDown
        expr: min by (namespace, job, source) (kvroute_discovery_up{job="kvroute"}) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A router cannot look for replicas through {{ $labels.source }}.
          description: It keeps those that it has, and will miss new ones. Its log has the cause.
