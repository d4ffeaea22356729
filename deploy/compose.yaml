# One box: a vLLM replica on each GPU, the router, Prometheus and Grafana. docs/deploy.md has the settings.
name: kvroute

services:
  kvroute:
    build: {context: .., dockerfile: deploy/Dockerfile, target: gpu}
    image: kvroute:0.1.0-gpu
    pull_policy: build
    command: up ${MODEL:?name the model to serve} --host 0.0.0.0 --admin-host 0.0.0.0 -- ${VLLM_ARGS:-}
    environment:
      KVROUTE_ADMIN_KEY: ${KVROUTE_ADMIN_KEY:?choose a key for the admin port}
      KVROUTE_API_KEY:
      HF_TOKEN:
    ports:
      # Docker's published ports bypass the host's firewall, so opening this one is left to you.
      - ${LISTEN:-127.0.0.1:8000}:8000
      - 127.0.0.1:29000:29000
    volumes:
      - cache:/home/vllm/.cache
    # Only a ceiling. kvroute gives the offloaded caches half of the memory that is available.
    shm_size: 4096g
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}
    healthcheck:
      test: [CMD, python3, -c, "import httpx; httpx.get('http://127.0.0.1:29000/readiness', trust_env=False).raise_for_status()"]
      start_period: 30m
    init: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    stop_grace_period: 4m  # streams get 3 minutes to finish
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus/prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ./prometheus/alerts.yaml:/etc/prometheus/alerts.yaml:ro
      - prometheus:/prometheus
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?choose a password for Grafana}
      GF_ANALYTICS_REPORTING_ENABLED: "false"
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana/datasource.yaml:/etc/grafana/provisioning/datasources/prometheus.yaml:ro
      - ./grafana/provider.yaml:/etc/grafana/provisioning/dashboards/kvroute.yaml:ro
      - ./grafana/dashboard.json:/etc/grafana/dashboards/kvroute.json:ro
      - grafana:/var/lib/grafana
    restart: unless-stopped

volumes:
  cache:
  prometheus:
  grafana:
