{{- if not (or .Values.insecure .Values.adminToken.existingSecret) -}}
{{- $name := include "tidelog.adminSecret" . -}}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "tidelog.labels" . | nindent 4 }}
  annotations: {helm.sh/resource-policy: keep}
type: Opaque
data:
  {{- range list "token" "signing-key" }}
  {{ . }}: {{ lookup "v1" "Secret" $.Release.Namespace $name | dig "data" . (randAlphaNum 48 | b64enc) | quote }}
  {{- end }}
{{- end }}
