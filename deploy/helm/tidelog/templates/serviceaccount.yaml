{{- if .Values.serviceAccount.create -}}
# It needs no right in Kubernetes. It is the identity by which every role reaches the bucket.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "tidelog.serviceAccount" . | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "tidelog.labels" . | nindent 4 }}
  {{- with .Values.serviceAccount.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
automountServiceAccountToken: false
{{- end }}
