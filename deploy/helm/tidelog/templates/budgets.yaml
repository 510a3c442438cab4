{{- range $role := list "metadata" "bookie" "broker" }}
---
# One budget for the role in all zones: a segment survives the absence of one of its three bookies.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "tidelog.name" $ }}-{{ $role }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- include "tidelog.labels" $ | nindent 4 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "tidelog.roleSelector" (list $ $role) | nindent 6 }}
{{- end }}
