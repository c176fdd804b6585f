# Headless: its name has an address for each engine of every pool, and routers follow it.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "baton.name" . }}-engines
  labels: {{- include "baton.labels" . | nindent 4 }}
spec:
  clusterIP: None
  # Routers check health themselves. A drained engine is not ready, and must stay in reach to be resumed.
  publishNotReadyAddresses: true
  selector:
    {{- include "baton.selector" . | nindent 4 }}
    app.kubernetes.io/component: engine
  ports:
    - {name: http, port: {{ .Values.port }}, targetPort: http}
{{- if .Values.networkPolicy }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "baton.name" . }}-engines
  labels: {{- include "baton.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels:
      {{- include "baton.selector" . | nindent 6 }}
      app.kubernetes.io/component: engine
  policyTypes: [Ingress]
  ingress:
    # On every port, because the system picks the one that receives KV.
    - from:
        - podSelector:
            matchLabels: {{- include "baton.selector" . | nindent 14 }}
{{- end }}
