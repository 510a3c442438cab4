{{/* What every object's name starts with. */}}
{{- define "tidelog.name" -}}
{{- contains "tidelog" .Release.Name | ternary .Release.Name (printf "%s-tidelog" .Release.Name) -}}
{{- end }}

{{- define "tidelog.selector" -}}
app.kubernetes.io/name: tidelog
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "tidelog.labels" -}}
{{ include "tidelog.selector" . }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ printf "%s-%s" .Chart.Name .Chart.Version | replace "+" "_" }}
{{- end }}

{{/* Takes the root and a role. */}}
{{- define "tidelog.roleSelector" -}}
{{ include "tidelog.selector" (first .) }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{/* The DNS domain of a role's pods. Takes the root and the role. */}}
{{- define "tidelog.domain" -}}
{{- $ := first . -}}
{{ include "tidelog.name" $ }}-{{ last . }}.{{ $.Release.Namespace }}.svc.{{ $.Values.clusterDomain }}
{{- end }}

{{/* Takes a role. */}}
{{- define "tidelog.port" -}}
{{ get (dict "metadata" 7630 "bookie" 7640 "broker" 7650) . }}
{{- end }}

{{- define "tidelog.scheme" -}}
{{ .Values.insecure | ternary "http" "https" }}
{{- end }}

{{/* The metadata nodes, as N=HOST:PORT,... */}}
{{- define "tidelog.peers" -}}
{{- $peers := list -}}
{{- $domain := include "tidelog.domain" (list . "metadata") -}}
{{- range $id := untilStep 1 (int (add1 .Values.metadata.replicas)) 1 -}}
{{- $peers = append $peers (printf "%d=%s-metadata-%d.%s:7630" $id (include "tidelog.name" $) $id $domain) -}}
{{- end -}}
{{ join "," $peers }}
{{- end }}

{{/* The bookies' StatefulSets by name, each with its zone and its share of the replicas, as YAML. */}}
{{- define "tidelog.bookieSets" -}}
{{- $zones := .Values.zones | default (list "") -}}
{{- range $index, $zone := $zones }}
{{ printf "%s-bookie-%s" (include "tidelog.name" $) (regexReplaceAll "[^a-z0-9]+" (lower $zone) "-") | trimSuffix "-" }}:
  zone: {{ quote $zone }}
  replicas: {{ div (sub (add $.Values.bookie.replicas (len $zones)) (add1 $index)) (len $zones) }}
{{- end }}
{{- end }}

{{/* The DNS names of the nodes' certificate, with commas between. Nodes know each other by the first. */}}
{{- define "tidelog.hosts" -}}
{{- $service := printf "%s.%s.svc" (include "tidelog.name" .) .Release.Namespace -}}
{{- $hosts := list "tidelog-node" "localhost" (include "tidelog.name" .) (trimSuffix ".svc" $service) $service -}}
{{- $hosts = append $hosts (printf "%s.%s" $service .Values.clusterDomain) -}}
{{- $hosts = append $hosts (printf "*.%s" (include "tidelog.domain" (list . "broker"))) -}}
{{ concat $hosts .Values.tls.extraHosts | uniq | join "," }}
{{- end }}

{{- define "tidelog.tlsSecret" -}}
{{ .Values.tls.existingSecret | default (printf "%s-tls" (include "tidelog.name" .)) }}
{{- end }}

{{- define "tidelog.adminSecret" -}}
{{ .Values.adminToken.existingSecret | default (printf "%s-admin" (include "tidelog.name" .)) }}
{{- end }}

{{- define "tidelog.monitorSecret" -}}
{{ .Values.monitoring.serviceMonitor.tokenSecret | default (printf "%s-monitor" (include "tidelog.name" .)) }}
{{- end }}

{{- define "tidelog.serviceAccount" -}}
{{ .Values.serviceAccount.name | default (.Values.serviceAccount.create | ternary (include "tidelog.name" .) "default") }}
{{- end }}
