{{/*
A release's name may have dots or begin with a digit, and a Service's may not.
It is short enough that a pool's name fits after it, within a StatefulSet's 52 characters.
*/}}
{{- define "baton.name" -}}
{{- $name := .Release.Name | replace "." "-" -}}
{{- if regexMatch "^[0-9]" $name }}{{ $name = printf "baton-%s" $name }}{{ end -}}
{{- ternary $name (printf "%s-baton" $name) (contains "baton" $name) | trunc 40 | trimAll "-" -}}
{{- end }}

{{- define "baton.selector" -}}
app.kubernetes.io/name: baton
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "baton.labels" -}}
{{ include "baton.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "baton.secret" -}}
{{ .Values.keys.existingSecret | default (include "baton.name" .) }}
{{- end }}

{{/* Empty if there is no config file. */}}
{{- define "baton.configSecret" -}}
{{ ternary (printf "%s-config" (include "baton.name" .)) .Values.configSecret (not (empty .Values.config)) }}
{{- end }}

{{- define "baton.volumes" -}}
- {name: tmp, emptyDir: {}}
{{- with include "baton.configSecret" . }}
- {name: baton-config, secret: {secretName: {{ quote . }}}}
{{- end }}
{{- end }}

{{/* A map of flags as arguments. They are not variables, because a misspelt variable would go unnoticed. */}}
{{- define "baton.flags" -}}
{{- range $name, $values := . }}
{{- range $value := ternary $values (list $values) (kindIs "slice" $values) }}
{{- $text := ternary $value (toJson $value) (kindIs "string" $value) }}
{{- if eq (toJson $value) "true" }}
- {{ printf "--%s" $name | quote }}
{{- else if not (has (toJson $value) (list "false" "null")) }}
- {{ printf "--%s=%s" $name $text | quote }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}

{{/* The next three take (dict "root" $ "pod" SETTINGS), where SETTINGS is `router` or a pool. */}}
{{- define "baton.annotations" -}}
checksum/keys: {{ toJson .root.Values.keys | sha256sum | quote }}
{{- with .root.Values.config }}
checksum/config: {{ sha256sum . | quote }}
{{- end }}
{{- with .pod.podAnnotations }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{- define "baton.pod" -}}
# Otherwise a Service named "baton" sets BATON_PORT to a URL.
enableServiceLinks: false
automountServiceAccountToken: false
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- with .root.Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- range $key, $value := pick .pod "nodeSelector" "tolerations" "affinity" }}
{{- if $value }}
{{ $key }}: {{- toYaml $value | nindent 2 }}
{{- end }}
{{- end }}
{{- end }}

{{/* It ends inside `env`, so that the caller can add to it. */}}
{{- define "baton.container" -}}
{{- $values := .root.Values -}}
{{- $repository := required "set image.repository to your build of deploy/Dockerfile" $values.image.repository -}}
image: {{ printf "%s:%s" $repository ($values.image.tag | default .root.Chart.AppVersion) | quote }}
imagePullPolicy: {{ $values.image.pullPolicy }}
command: [baton]
ports:
  - {name: http, containerPort: {{ $values.port }}}
# Not /health: a restart does nothing for a router without engines, and would undo an engine's drain.
livenessProbe:
  httpGet: {path: /openapi.json, port: http}
  timeoutSeconds: 5
  failureThreshold: 6
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
resources: {{- toYaml (.pod.resources | default dict) | nindent 2 }}
volumeMounts:
  - {name: tmp, mountPath: /tmp}
  {{- if include "baton.configSecret" .root }}
  - {name: baton-config, mountPath: /etc/baton, readOnly: true}
  {{- end }}
  {{- with .pod.volumeMounts }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
env:
  - {name: BATON_HOST, value: 0.0.0.0}
  - {name: BATON_PORT, value: {{ quote $values.port }}}
  - {name: BATON_DRAIN_TIMEOUT, value: {{ quote $values.drainSeconds }}}
  - name: BATON_CLUSTER_KEY
    valueFrom:
      secretKeyRef: {name: {{ include "baton.secret" .root | quote }}, key: cluster-key}
  - name: BATON_API_KEY
    valueFrom:
      secretKeyRef: {name: {{ include "baton.secret" .root | quote }}, key: api-key, optional: true}
  {{- with .pod.env }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end }}
