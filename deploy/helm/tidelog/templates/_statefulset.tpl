{{/*
The StatefulSet of any role. Takes a dict of root, role, name, replicas and the role's own `settings`, and optionally
more `env` and the one `zone` that its pods run in.
*/}}
{{- define "tidelog.statefulSet" -}}
{{- $root := .root -}}
{{- $all := .root.Values -}}
{{- $own := get $all .role -}}
{{- $isBroker := eq .role "broker" -}}
{{- $roleSelector := include "tidelog.roleSelector" (list $root .role) | fromYaml -}}
{{- $selector := deepCopy $roleSelector -}}
{{- with .zone }}{{ $_ := set $selector "tidelog/zone" . }}{{ end -}}
{{- if gt (len .name) 52 }}
{{- fail (printf "the name %s has more than the 52 characters that a StatefulSet can have: shorten the release's" .name) }}
{{- end -}}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ .name }}
  namespace: {{ $root.Release.Namespace | quote }}
  labels:
    {{- include "tidelog.labels" $root | nindent 4 }}
    app.kubernetes.io/component: {{ .role }}
spec:
  serviceName: {{ include "tidelog.name" $root }}-{{ .role }}
  replicas: {{ int .replicas }}
  # No node is ready before others run, so none may wait for another to be ready.
  podManagementPolicy: Parallel
  {{- if eq .role "metadata" }}
  # A pod's index is its node's id.
  ordinals: {start: 1}
  {{- end }}
  {{- if eq .role "bookie" }}
  # The zones' StatefulSets would roll at the same time, and take a majority of the copies down together.
  updateStrategy: {type: OnDelete}
  {{- else }}
  updateStrategy: {type: RollingUpdate}
  # A restarted pod has a new address, and DNS caches may keep the old one for this long.
  minReadySeconds: 30
  {{- end }}
  selector:
    matchLabels: {{- toYaml $selector | nindent 6 }}
  template:
    metadata:
      labels: {{- merge (dict) $selector $own.podLabels | toYaml | nindent 8 }}
      {{- with $own.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ include "tidelog.serviceAccount" $root | quote }}
      automountServiceAccountToken: false
      # Kubernetes would set variables such as TIDELOG_PORT for each Service, and settings have the same prefix.
      enableServiceLinks: false
      # A node gives up on a graceful stop after 25 s, and a broker pauses for 5 s before it.
      terminationGracePeriodSeconds: 35
      securityContext: {{- toYaml $all.podSecurityContext | nindent 8 }}
      {{- with $all.image.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ quote . }}
        {{- end }}
      {{- end }}
      {{- with $own.priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      {{- with $own.nodeSelector }}
      nodeSelector: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with $own.tolerations }}
      tolerations: {{- toYaml . | nindent 8 }}
      {{- end }}
      affinity:
        {{- if $all.zones }}
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  - key: {{ $all.zoneLabel }}
                    operator: In
                    values: {{ empty .zone | ternary $all.zones (list .zone) | toJson }}
        {{- end }}
        {{- $apart := dict "topologyKey" "kubernetes.io/hostname" "labelSelector" (dict "matchLabels" $roleSelector) }}
        podAntiAffinity:
          {{- if and (not $isBroker) (eq $all.separateMachines "required") }}
          requiredDuringSchedulingIgnoredDuringExecution: {{- list $apart | toYaml | nindent 12 }}
          {{- else }}
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm: {{- toYaml $apart | nindent 16 }}
          {{- end }}
      {{- if not .zone }}
      topologySpreadConstraints:
        - topologyKey: {{ $all.zoneLabel }}
          maxSkew: 1
          # Brokers keep nothing, so those of a zone that is down may start in another.
          whenUnsatisfiable: {{ if and $all.zones (not $isBroker) }}DoNotSchedule{{ else }}ScheduleAnyway{{ end }}
          labelSelector:
            matchLabels: {{- toYaml $roleSelector | nindent 14 }}
      {{- end }}
      containers:
        - name: {{ .role }}
          image: {{ printf "%s:%s" $all.image.repository ($all.image.tag | default $root.Chart.AppVersion) | quote }}
          imagePullPolicy: {{ $all.image.pullPolicy }}
          args: [{{ .role }}]
          env: {{- include "tidelog.env" . | trim | nindent 12 }}
          {{- with $all.store.existingSecret }}
          envFrom:
            - secretRef: {name: {{ quote . }}}
          {{- end }}
          ports:
            - {name: tidelog, containerPort: {{ include "tidelog.port" .role }}}
            {{- if and $isBroker $own.kafka.enabled }}
            - {name: kafka, containerPort: 9092}
            {{- end }}
          # /healthz answers while a node still recovers or waits for others, so no startup probe is needed.
          livenessProbe:
            httpGet: {path: /healthz, port: tidelog, scheme: {{ include "tidelog.scheme" $root | upper }}}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: tidelog, scheme: {{ include "tidelog.scheme" $root | upper }}}
            periodSeconds: 5
            timeoutSeconds: 3
          {{- if $isBroker }}
          # The Service stops sending new connections before the broker stops taking them.
          lifecycle:
            preStop:
              sleep: {seconds: 5}
          {{- end }}
          # A node's last line says why it failed.
          terminationMessagePolicy: FallbackToLogsOnError
          resources: {{- toYaml $own.resources | nindent 12 }}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /var/lib/tidelog}
            {{- if not $all.insecure }}
            - {name: tls, mountPath: /etc/tidelog/tls, readOnly: true}
            {{- if $isBroker }}
            - {name: admin, mountPath: /etc/tidelog/admin, readOnly: true}
            {{- end }}
            {{- end }}
      {{- with include "tidelog.volumes" . | trim }}
      volumes: {{- . | nindent 8 }}
      {{- end }}
  {{- if not $isBroker }}
  volumeClaimTemplates:
    - apiVersion: v1
      kind: PersistentVolumeClaim
      metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with $own.storage.className }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ quote $own.storage.size }}}
  {{- end }}
{{- end }}

{{/* Takes the same dict. Settings are variables, so that commands under `kubectl exec` have them too. */}}
{{- define "tidelog.env" -}}
{{- $all := .root.Values -}}
{{- $own := get $all .role -}}
{{- $port := include "tidelog.port" .role -}}
{{- $settings := merge (dict "listen" (printf "[::]:%s" $port) "store" $all.store.url) .settings -}}
{{- if ne .role "metadata" -}}
{{- $_ := set $settings "metadata" (regexReplaceAll "[0-9]+=" (include "tidelog.peers" .root) "") -}}
{{- $_ := set $settings "advertise" (printf "$(POD_NAME).%s:%s" (include "tidelog.domain" (list .root .role)) $port) -}}
{{- end -}}
{{- $_ := merge $settings ($all.insecure | ternary (dict "insecure" true) (dict "tls-dir" "/etc/tidelog/tls")) }}
- name: POD_NAME
  valueFrom:
    fieldRef: {fieldPath: metadata.name}
- name: POD_INDEX
  valueFrom:
    fieldRef: {fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']"}
{{- range $flag, $value := mergeOverwrite $settings $own.settings }}
{{- if toString $value }}
- name: TIDELOG_{{ upper $flag | replace "-" "_" }}
  {{- /* Helm reads numbers as floats, and would print a large one with an exponent. */}}
  value: {{ kindIs "float64" $value | ternary (toJson $value) $value | quote }}
{{- end }}
{{- end }}
{{- range $name, $value := dict "AWS_REGION" $all.store.region "AWS_ENDPOINT_URL" $all.store.endpoint }}
{{- if $value }}
- name: {{ $name }}
  value: {{ quote $value }}
{{- end }}
{{- end }}
{{- with concat (.env | default list) $own.env }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{/* Takes the same dict. Secrets are mounted whole, since only then does a renewal reach a running pod. */}}
{{- define "tidelog.volumes" -}}
{{- $all := .root.Values -}}
{{- $isBroker := eq .role "broker" -}}
{{- if $isBroker }}
- name: data
  emptyDir: {sizeLimit: {{ add1 $all.broker.diskCacheGiB }}Gi}
{{- end }}
{{- if not $all.insecure }}
- name: tls
  secret:
    secretName: {{ include "tidelog.tlsSecret" .root | quote }}
    defaultMode: 288 # 0440
{{- if $isBroker }}
- name: admin
  secret:
    secretName: {{ include "tidelog.adminSecret" .root | quote }}
    defaultMode: 288 # 0440
{{- end }}
{{- end }}
{{- end }}
