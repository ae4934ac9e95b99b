{{- $wanted := dict "decoder" .Values.decoder.databaseSecret "apply" .Values.apply.databaseSecret "archiver" .Values.archiver.node "fanout" .Values.fanout.node "monitor" .Values.monitor.enabled }}
{{- range $name, $port := dict "decoder" 9471 "apply" 9472 "archiver" 9473 "monitor" 9474 "fanout" 9475 }}
{{- if get $wanted $name }}
{{- $own := get $.Values $name }}
{{- $archiver := eq $name "archiver" }}
{{- $args := list $name }}
{{- if $archiver }}{{ $args = concat $args (list "--dir" "/archive" "--node" $own.node "--set" (join "," $own.sets)) }}{{ end }}
{{- if eq $name "fanout" }}{{ $args = concat $args (list "--node" $own.node "--set" (join "," $own.sets)) }}{{ end }}
{{- $pod := dict "root" $ "name" $name "own" $own "port" $port "args" (concat $args ($own.args | default list)) }}
{{- $replicas := hasKey $own "replicas" | ternary $own.replicas 1 | int }}
---
apiVersion: apps/v1
kind: {{ $archiver | ternary "StatefulSet" "Deployment" }}
metadata:
  name: {{ $.Release.Name }}-{{ $name }}
  labels: {{- include "walbus.labels" $pod | nindent 4 }}
spec:
  replicas: {{ $replicas }}
  selector:
    matchLabels: {{- include "walbus.labels" $pod | nindent 6 }}
  template:
    metadata:
      labels: {{- include "walbus.labels" $pod | nindent 8 }}
    spec:
      {{- include "walbus.pod" $pod | nindent 6 }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "walbus.labels" $pod | nindent 14 }}
  {{- if $archiver }}
  serviceName: {{ $.Release.Name }}-{{ $name }}
  volumeClaimTemplates:
    - metadata: { name: archive }
      spec:
        accessModes: [ReadWriteOnce]
        resources: { requests: { storage: {{ $own.storage.size }} } }
        {{- with $own.storage.className }}
        storageClassName: {{ . }}
        {{- end }}
  {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $.Release.Name }}-{{ $name }}
  labels: {{- include "walbus.labels" $pod | nindent 4 }}
spec:
  selector: {{- include "walbus.labels" $pod | nindent 4 }}
  ports: [{ name: http, port: {{ $port }}, targetPort: http }]
{{- if gt $replicas 1 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $.Release.Name }}-{{ $name }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "walbus.labels" $pod | nindent 6 }}
{{- end }}
{{- if and $.Values.migrate (has $name (list "decoder" "apply")) }}
{{- $init := $own.node | empty | ternary (list "init") (list "init" "--node" $own.node) }}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ $.Release.Name }}-{{ $name }}-init
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  backoffLimit: 4
  template:
    spec:
      restartPolicy: Never
      {{- include "walbus.pod" (dict "root" $ "name" "init" "own" $own "args" $init) | nindent 6 }}
{{- end }}
{{- end }}
{{- end }}
