# Built from infra/Dockerfile. The tag defaults to the chart's appVersion.
image: { repository: walbus, tag: '', pullSecrets: [] }

kafka:
  brokers: ''
  topicPrefix: walbus

# Each service is deployed once it has what it needs: a databaseSecret, a node, or enabled.
#   databaseSecret  an existing Secret whose key "url" is the connection string
#   kafkaSecret     an existing Secret, mounted at /secrets/kafka, whose key "kafka.properties" is for --kafka-config
#   filesSecret     an existing Secret, mounted at /secrets/files, for certificates; its key "pgpass" is the password file
#   tokenSecret     an existing Secret whose key "token" guards the data routes
#   node            for decoder and apply: what the migration hook names the database
decoder:
  databaseSecret: ''
  node: ''
  replicas: 2
  spoolSize: 20Gi
apply:
  databaseSecret: ''
  node: ''
  replicas: 2
  spoolSize: 2Gi
archiver:
  node: ''
  sets: [default, default_insert_only, ddl_sql]
  storage: { size: 20Gi, className: '' }
fanout:
  node: ''
  sets: [default, default_insert_only]
monitor:
  enabled: true

# For each service that has none of its own. Each may also have args, env, nodeSelector and tolerations.
resources:
  requests: { cpu: 100m, memory: 256Mi }
  limits: { memory: 1Gi }

# Runs "walbus init" before each install and upgrade.
migrate: true

serviceMonitor: { enabled: false, labels: {} }
# runbookBase is put before each alert's docs/runbook.md.
prometheusRule: { enabled: false, labels: {}, runbookBase: '' }
dashboards: { enabled: false, labels: { grafana_dashboard: '1' } }
