{{- $sets := include "tidelog.bookieSets" . | fromYaml -}}

{{- /* Fewer replicas, or other zones, remove bookies. Removing several that hold copies would lose messages. */ -}}
{{- $selector := include "tidelog.roleSelector" (list . "bookie") | fromYaml -}}
{{- $unprepared := list -}}
{{- range $running := (lookup "apps/v1" "StatefulSet" .Release.Namespace "").items -}}
{{- if deepEqual $selector (omit ($running.spec.selector.matchLabels | default dict) "tidelog/zone") -}}
{{- range untilStep (int (dig $running.metadata.name "replicas" 0 $sets)) (int $running.spec.replicas) 1 -}}
{{- $pod := printf "%s-%d" $running.metadata.name . -}}
{{- if not (has $pod $.Values.bookie.decommissioned) }}{{ $unprepared = append $unprepared $pod }}{{ end -}}
{{- end -}}
{{- end -}}
{{- end -}}
{{- with $unprepared -}}
{{- $advice := "Run `tidelog cluster decommission` for each, and then list it in bookie.decommissioned" -}}
{{- fail (printf "this would remove the bookies %s. %s" (join ", " .) $advice) -}}
{{- end -}}

{{- range $name, $set := $sets }}
---
{{- $settings := dict "zone" $set.zone "data-dir" "/var/lib/tidelog/bookie" }}
{{ include "tidelog.statefulSet" (merge (dict "root" $ "role" "bookie" "name" $name "settings" $settings) $set) }}
{{- end }}
