{{- $monitoring := .Values.monitoring -}}
{{- $name := include "tidelog.name" . -}}
{{- $labels := merge (include "tidelog.labels" . | fromYaml) $monitoring.labels -}}
{{- if $monitoring.serviceMonitor.enabled }}
{{- /* Two, because the operator skips a whole monitor while its token's Secret is missing, and only brokers need one. */}}
{{- range $part, $roles := dict "storage" (list "metadata" "bookie") "brokers" (list "broker") }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ $name }}-{{ $part }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- toYaml $labels | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "tidelog.selector" $ | nindent 6 }}
    matchExpressions:
      - {key: app.kubernetes.io/component, operator: In, values: {{ toJson $roles }}}
  endpoints:
    - port: tidelog
      interval: {{ $monitoring.serviceMonitor.interval }}
      scheme: {{ include "tidelog.scheme" $ }}
      {{- if not $.Values.insecure }}
      tlsConfig:
        # Pods are scraped by address. Whoever asks for the name tidelog-node has to show a node's certificate.
        serverName: localhost
        ca:
          secret: {name: {{ include "tidelog.tlsSecret" $ | quote }}, key: ca.crt}
      {{- if eq $part "brokers" }}
      authorization:
        credentials: {name: {{ include "tidelog.monitorSecret" $ | quote }}, key: token}
      {{- end }}
      {{- end }}
      # The rules and the dashboard take a job for a cluster, and an instance for a node.
      relabelings:
        - {action: replace, targetLabel: job, replacement: tidelog/{{ $.Release.Namespace }}/{{ $.Release.Name }}}
        - {action: replace, targetLabel: instance, sourceLabels: [__meta_kubernetes_pod_name]}
{{- end }}
{{- end }}
{{- with $monitoring.rules }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $name }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- toYaml $labels | nindent 4 }}
spec:
  groups: {{- (fromYaml .).groups | required "monitoring.rules must hold a rule file: use --set-file" | toYaml | nindent 4 }}
{{- end }}
{{- with $monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-dashboard
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- include "tidelog.labels" $ | nindent 4 }}
    grafana_dashboard: "1"
data:
  tidelog.json: {{ quote . }}
{{- end }}
