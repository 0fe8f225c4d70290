# Postfix, nbmilter, Prometheus and Grafana, reachable from this machine only.
name: nbmilter

services:
  postfix:
    build: postfix
    restart: unless-stopped
    depends_on:
      nbmilter:
        condition: service_healthy
    ports: ["127.0.0.1:2525:25"]
    volumes: ["queue:/var/spool/postfix", "mail:/var/vmail"]
    networks:
      default:
        ipv4_address: 172.29.25.2

  nbmilter:
    build:
      context: ..
      dockerfile: docker/Dockerfile
    restart: unless-stopped
    init: true
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    stop_grace_period: 90s
    tmpfs: [/tmp]
    ports: ["127.0.0.1:9325:9325"]
    volumes: ["./nbmilter.yaml:/etc/nbmilter/nbmilter.yaml:ro", "state:/var/lib/nbmilter"]
    networks:
      default:
        ipv4_address: 172.29.25.3

  prometheus:
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ../config/prometheus/alerts.yml:/etc/prometheus/alerts.yml:ro
      - metrics:/prometheus

  grafana:
    image: grafana/grafana:12.1.0
    restart: unless-stopped
    ports: ["127.0.0.1:3000:3000"]
    environment:
      # Anyone who can reach the port may look, and there is no account with a known password.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/nbmilter.json
    volumes:
      - ./grafana/datasource.yaml:/etc/grafana/provisioning/datasources/nbmilter.yaml:ro
      - ./grafana/dashboards.yaml:/etc/grafana/provisioning/dashboards/nbmilter.yaml:ro
      - ../config/grafana:/etc/grafana/dashboards:ro

networks:
  default:
    ipam:
      config:
        # Fixed addresses let Postfix and nbmilter trust each other and nobody else.
        - subnet: 172.29.25.0/24
          ip_range: 172.29.25.128/25
          gateway: 172.29.25.1

volumes:
  queue:
  mail:
  state:
  metrics:
