# For trying walbus out: no passwords, and ports on loopback only.
x-postgres: &postgres
  image: postgres:16-alpine
  command: [postgres, -c, wal_level=logical, -c, max_slot_wal_keep_size=10GB]
  environment: { POSTGRES_HOST_AUTH_METHOD: trust }
  healthcheck: { test: [CMD, pg_isready, -h, 127.0.0.1, -U, postgres], interval: 2s, retries: 30 }

x-walbus: &walbus
  build: { context: ., dockerfile: infra/Dockerfile }
  environment: { WALBUS_KAFKA_BROKERS: 'kafka:9092' }
  depends_on: { set-up: { condition: service_completed_successfully }, kafka: { condition: service_started } }

services:
  provider: { <<: *postgres, ports: ['127.0.0.1:5441:5432'] }
  subscriber: { <<: *postgres, ports: ['127.0.0.1:5442:5432'] }
  kafka:
    image: apache/kafka:4.1.2
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: PLAINTEXT://:9092,CONTROLLER://:9093
      KAFKA_ADVERTISED_LISTENERS: PLAINTEXT://kafka:9092
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
  set-up:
    <<: *walbus
    entrypoint: [sh, /set-up.sh]
    volumes: ['./infra/compose/set-up.sh:/set-up.sh:ro']
    environment:
      { PROVIDER: 'postgres://postgres@provider/postgres', SUBSCRIBER: 'postgres://postgres@subscriber/postgres' }
    depends_on: { provider: { condition: service_healthy }, subscriber: { condition: service_healthy } }
  decoder: { <<: *walbus, command: [decoder, --database, 'postgres://postgres@provider/postgres'] }
  apply: { <<: *walbus, command: [apply, --database, 'postgres://postgres@subscriber/postgres'] }
  archiver:
    {
      <<: *walbus,
      command: [archiver, --node, shop, --dir, /archive],
      volumes: ['archive:/archive'],
      ports: ['127.0.0.1:9473:9473'],
    }
  monitor: { <<: *walbus, command: [monitor], ports: ['127.0.0.1:9474:9474'] }
  prometheus:
    image: prom/prometheus:v2.53.0
    volumes:
      [
        './infra/compose/prometheus.yml:/etc/prometheus/prometheus.yml:ro',
        './infra/prometheus/alerts.yml:/etc/prometheus/alerts.yml:ro',
      ]
    ports: ['127.0.0.1:9090:9090']
  grafana:
    image: grafana/grafana:11.1.0
    environment:
      {
        GF_AUTH_ANONYMOUS_ENABLED: 'true',
        GF_ANALYTICS_REPORTING_ENABLED: 'false',
        GF_ANALYTICS_CHECK_FOR_UPDATES: 'false',
      }
    volumes:
      [
        './infra/grafana/provisioning:/etc/grafana/provisioning:ro',
        './infra/grafana/dashboards:/var/lib/grafana/dashboards:ro',
      ]
    ports: ['127.0.0.1:3000:3000']

volumes:
  archive:
