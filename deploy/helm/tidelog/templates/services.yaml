# Where clients start. Any broker answers any request.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "tidelog.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "tidelog.labels" . | nindent 4 }}
  {{- with .Values.broker.service.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.broker.service.type }}
  selector: {{- include "tidelog.roleSelector" (list . "broker") | nindent 4 }}
  ports:
    - {name: tidelog, port: 7650, targetPort: tidelog}
    {{- if .Values.broker.kafka.enabled }}
    - {name: kafka, port: 9092, targetPort: kafka}
    {{- end }}
{{- range $role := list "metadata" "bookie" "broker" }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ include "tidelog.name" $ }}-{{ $role }}
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- include "tidelog.labels" $ | nindent 4 }}
    app.kubernetes.io/component: {{ $role }}
spec:
  clusterIP: None
  # Nodes must find each other to become ready, and a broker must be reached while it hands its partitions over.
  publishNotReadyAddresses: true
  selector: {{- include "tidelog.roleSelector" (list $ $role) | nindent 4 }}
  ports:
    - {name: tidelog, port: {{ include "tidelog.port" $role }}, targetPort: tidelog}
{{- end }}
