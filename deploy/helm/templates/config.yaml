{{- if and .Values.config .Values.configSecret }}
{{- fail "set config or configSecret, not both" }}
{{- else if .Values.config }}
# A Secret, because the file may hold keys.
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "baton.configSecret" . }}
  labels: {{- include "baton.labels" . | nindent 4 }}
data:
  baton.toml: {{ b64enc .Values.config | quote }}
{{- end }}
