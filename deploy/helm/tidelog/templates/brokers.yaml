{{- $broker := .Values.broker -}}
{{- $settings := dict "advertise-client" $broker.advertiseClient -}}
{{- if $broker.kafka.enabled -}}
{{- $_ := merge $settings (dict "kafka-listen" "[::]:9092" "kafka-advertise" $broker.kafka.advertise) -}}
{{- end -}}
{{- with $broker.diskCacheGiB -}}
{{- $_ := merge $settings (dict "cache-dir" "/var/lib/tidelog/cache" "cache-size" (printf "%dGiB" (int .))) -}}
{{- end -}}
{{- if not .Values.insecure -}}
{{- $_ := set $settings "admin-token-file" "/etc/tidelog/admin/token" -}}
{{- if not .Values.adminToken.existingSecret -}}
{{- $_ := merge $settings (dict "signing-key-file" "/etc/tidelog/admin/signing-key") -}}
{{- end -}}
{{- /* For client commands under `kubectl exec`. */ -}}
{{- $_ := merge $settings (dict "server" "localhost:7650" "tls-ca" "/etc/tidelog/tls/ca.crt") -}}
{{- $_ := set $settings "token-file" "/etc/tidelog/admin/token" -}}
{{- end -}}
{{- $name := printf "%s-broker" (include "tidelog.name" .) -}}
# Brokers keep nothing. They are a StatefulSet for the names, by which clients reach a partition's owner.
{{ include "tidelog.statefulSet" (dict "root" . "role" "broker" "name" $name "replicas" $broker.replicas "settings" $settings) }}
