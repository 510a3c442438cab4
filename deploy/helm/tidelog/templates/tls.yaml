{{- $tls := .Values.tls -}}
{{- if and $tls.existingSecret $tls.issuerRef -}}
{{- fail "set tls.existingSecret or tls.issuerRef, not both" -}}
{{- end -}}
{{- if not (or .Values.insecure $tls.existingSecret) -}}
{{- $name := include "tidelog.tlsSecret" . -}}
{{- $hosts := include "tidelog.hosts" . -}}
{{- if $tls.issuerRef -}}
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "tidelog.labels" . | nindent 4 }}
spec:
  secretName: {{ $name }}
  issuerRef: {{- toYaml $tls.issuerRef | nindent 4 }}
  commonName: tidelog-node
  dnsNames: {{- splitList "," $hosts | toYaml | nindent 4 }}
  ipAddresses: [127.0.0.1]
  usages: [digital signature, server auth, client auth]
  privateKey: {algorithm: ECDSA, size: 256, encoding: PKCS8}
{{- else -}}
{{- /* The CA is made once. Each upgrade signs a new certificate with it, which running nodes load by themselves. */ -}}
{{- $caName := printf "%s-ca" (include "tidelog.name" .) -}}
{{- $ca := dict -}}
{{- with (lookup "v1" "Secret" .Release.Namespace $caName).data -}}
{{- $ca = buildCustomCert (get . "tls.crt") (get . "tls.key") -}}
{{- else -}}
{{- $ca = genCAWithKey "Tidelog CA" 3650 (genPrivateKey "ecdsa") -}}
{{- end -}}
{{- $node := genSignedCertWithKey "tidelog-node" (list "127.0.0.1") (splitList "," $hosts | toJson | fromJsonArray) 365 $ca (genPrivateKey "ecdsa") -}}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $caName }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "tidelog.labels" . | nindent 4 }}
  # Like the volumes, it outlasts the release, so that clients trust a later one.
  annotations: {helm.sh/resource-policy: keep}
type: kubernetes.io/tls
data:
  tls.crt: {{ b64enc $ca.Cert }}
  tls.key: {{ b64enc $ca.Key }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "tidelog.labels" . | nindent 4 }}
type: kubernetes.io/tls
data:
  ca.crt: {{ b64enc $ca.Cert }}
  tls.crt: {{ b64enc $node.Cert }}
  tls.key: {{ b64enc $node.Key }}
{{- end -}}
{{- end }}
