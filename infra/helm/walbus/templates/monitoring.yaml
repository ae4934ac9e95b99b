{{- if .Values.serviceMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata: { name: {{ .Release.Name }}, labels: {{ toJson .Values.serviceMonitor.labels }} }
spec:
  selector:
    matchLabels: { app.kubernetes.io/name: walbus, app.kubernetes.io/instance: {{ .Release.Name }} }
  endpoints: [{ port: http, path: /metrics }]
{{- end }}
{{- if .Values.prometheusRule.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: { name: {{ .Release.Name }}, labels: {{ toJson .Values.prometheusRule.labels }} }
spec: {{- .Files.Get "files/alerts.yml" | replace "docs/runbook.md" (print .Values.prometheusRule.runbookBase "docs/runbook.md") | nindent 2 }}
{{- end }}
{{- if .Values.dashboards.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata: { name: {{ .Release.Name }}-dashboards, labels: {{ toJson .Values.dashboards.labels }} }
data: {{- (.Files.Glob "files/dashboards/*.json").AsConfig | nindent 2 }}
{{- end }}
