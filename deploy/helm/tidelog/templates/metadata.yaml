{{- $name := printf "%s-metadata" (include "tidelog.name" .) -}}
{{- with lookup "apps/v1" "StatefulSet" .Release.Namespace $name -}}
{{- if and .spec.replicas (ne (int .spec.replicas) (int $.Values.metadata.replicas)) -}}
{{- fail (printf "the metadata group has %d nodes, and its size cannot change" (int .spec.replicas)) -}}
{{- end -}}
{{- end -}}
# Apart from the pods, so that replacing a node does not restart the others, which are then the whole majority.
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "tidelog.labels" . | nindent 4 }}
data:
  join: {{ quote .Values.metadata.join }}
---
{{- $settings := dict "id" "$(POD_INDEX)" "peers" (include "tidelog.peers" .) "data-dir" "/var/lib/tidelog/metadata" }}
{{- $join := dict "name" "TIDELOG_JOIN" "valueFrom" (dict "configMapKeyRef" (dict "name" $name "key" "join")) }}
{{- $set := dict "root" . "role" "metadata" "name" $name "replicas" .Values.metadata.replicas }}
{{ include "tidelog.statefulSet" (merge $set (dict "settings" $settings "env" (list $join))) }}
