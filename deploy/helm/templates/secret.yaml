{{- if not .Values.keys.existingSecret }}
{{- $installed := lookup "v1" "Secret" .Release.Namespace (include "baton.name" .) }}
{{- $kept := dig "data" "cluster-key" "" $installed | b64dec }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "baton.name" . }}
  labels: {{- include "baton.labels" . | nindent 4 }}
data:
  cluster-key: {{ coalesce .Values.keys.cluster $kept (randAlphaNum 43) | b64enc | quote }}
  {{- with .Values.keys.api }}
  api-key: {{ b64enc . | quote }}
  {{- end }}
  {{- with .Values.keys.hfToken }}
  hf-token: {{ b64enc . | quote }}
  {{- end }}
{{- end }}
