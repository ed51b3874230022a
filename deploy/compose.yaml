# API_KEY=choose-one docker compose -f deploy/compose.yaml up
name: conceptserve
services:
  conceptserve:
    build: ..
    environment:
      CONCEPTSERVE_API_KEYS: ${API_KEY:?set API_KEY to a key of your choice}
      CONCEPTSERVE_BACKEND: torchserve
      CONCEPTSERVE_REDIS: redis://redis:6379
    ports: ["127.0.0.1:8080:8080", "127.0.0.1:50051:50051"]
    # The CPU limit sets the number of workers, and each takes about 1.2 GB.
    cpus: ${CPUS:-2}
    mem_limit: ${MEMORY:-6g}
    read_only: true
    tmpfs: ["/tmp:exec"] # The JVM unpacks its native libraries there.
    cap_drop: [ALL]
    init: true
    stop_grace_period: 70s
    restart: unless-stopped
    depends_on: [redis]
  redis:
    image: redis:7.2-alpine
    command: [redis-server, --save, "", --maxmemory, 256mb, --maxmemory-policy, allkeys-lru]
    restart: unless-stopped
  prometheus:
    image: prom/prometheus:v3.5.0
    volumes: ["./prometheus:/etc/prometheus:ro"]
    ports: ["127.0.0.1:9090:9090"]
  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_NEWS_NEWS_FEED_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/conceptserve.json
    volumes:
      - ./grafana/datasource.yaml:/etc/grafana/provisioning/datasources/prometheus.yaml:ro
      - ./grafana/dashboard.json:/etc/grafana/conceptserve.json:ro
    ports: ["127.0.0.1:3000:3000"]
