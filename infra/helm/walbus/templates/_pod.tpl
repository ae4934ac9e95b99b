{{- define "walbus.labels" -}}
app.kubernetes.io/name: walbus
app.kubernetes.io/instance: {{ .root.Release.Name }}
app.kubernetes.io/component: {{ .name }}
{{- end }}

{{/* Takes root, name, own (the service's values), args, and for a service its port. */}}
{{- define "walbus.pod" -}}
{{- $values := .root.Values }}
{{- $secrets := dict "database" .own.databaseSecret "kafka" .own.kafkaSecret "files" .own.filesSecret "token" .own.tokenSecret -}}
automountServiceAccountToken: false
# A Service's links would be taken for WALBUS_* settings.
enableServiceLinks: false
imagePullSecrets: {{ toJson $values.image.pullSecrets }}
nodeSelector: {{ toJson (.own.nodeSelector | default dict) }}
tolerations: {{ toJson (.own.tolerations | default list) }}
securityContext: { runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000, seccompProfile: { type: RuntimeDefault } }
containers:
  - name: {{ .name }}
    image: "{{ $values.image.repository }}:{{ $values.image.tag | default .root.Chart.AppVersion }}"
    args: {{ toJson .args }}
    env:
      - { name: WALBUS_HOST, value: 0.0.0.0 }
      - { name: WALBUS_KAFKA_BROKERS, value: {{ quote $values.kafka.brokers }} }
      - { name: WALBUS_TOPIC_PREFIX, value: {{ quote $values.kafka.topicPrefix }} }
      - { name: TMPDIR, value: /spool }
      {{- if $secrets.database }}
      - { name: WALBUS_DATABASE_URL_FILE, value: /secrets/database/url }
      {{- end }}
      {{- if $secrets.kafka }}
      - { name: WALBUS_KAFKA_CONFIG, value: /secrets/kafka/kafka.properties }
      {{- end }}
      {{- if $secrets.files }}
      - { name: PGPASSFILE, value: /secrets/files/pgpass }
      {{- end }}
      {{- if $secrets.token }}
      - { name: WALBUS_TOKEN_FILE, value: /secrets/token/token }
      {{- end }}
      {{- range .own.env }}
      - {{ toJson . }}
      {{- end }}
    {{- if .port }}
    ports: [{ name: http, containerPort: {{ .port }} }]
    # Liveness asks only whether the process answers, so that no outage elsewhere restarts it.
    livenessProbe: { httpGet: { path: /healthz, port: http }, periodSeconds: 15, timeoutSeconds: 10, failureThreshold: 6 }
    # An archiver can serve its files while Kafka is away.
    readinessProbe: { httpGet: { path: {{ eq .name "archiver" | ternary "/healthz" "/readyz" }}, port: http }, periodSeconds: 5, timeoutSeconds: 5 }
    {{- end }}
    resources: {{ toJson (.own.resources | default $values.resources) }}
    securityContext: { readOnlyRootFilesystem: true, allowPrivilegeEscalation: false, capabilities: { drop: [ALL] } }
    volumeMounts:
      - { name: spool, mountPath: /spool }
      {{- if eq .name "archiver" }}
      - { name: archive, mountPath: /archive }
      {{- end }}
      {{- range $kind, $secret := $secrets }}{{ if $secret }}
      - { name: {{ $kind }}, mountPath: /secrets/{{ $kind }}, readOnly: true }
      {{- end }}{{ end }}
volumes:
  - { name: spool, emptyDir: { sizeLimit: {{ .own.spoolSize | default "1Gi" }} } }
  {{- range $kind, $secret := $secrets }}{{ if $secret }}
  - { name: {{ $kind }}, secret: { secretName: {{ quote $secret }} } }
  {{- end }}{{ end }}
{{- end }}
