{{- $name := include "baton.name" . }}
{{- $router := .Values.router }}
{{- $shared := dict "root" . "pod" $router }}
{{- $strategy := "least-conn" }}
{{- range .Values.pools }}
{{- if eq (.role | default $.Values.engines.role) "prefill" }}{{ $strategy = "disaggregated" }}{{ end }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}-router
  labels: {{- include "baton.labels" . | nindent 4 }}
spec:
  replicas: {{ $router.replicas }}
  selector:
    matchLabels:
      {{- include "baton.selector" . | nindent 6 }}
      app.kubernetes.io/component: router
  template:
    metadata:
      labels:
        {{- include "baton.labels" . | nindent 8 }}
        app.kubernetes.io/component: router
      annotations: {{- include "baton.annotations" $shared | nindent 8 }}
    spec:
      {{- include "baton.pod" $shared | nindent 6 }}
      terminationGracePeriodSeconds: {{ add .Values.drainSeconds 15 }}
      containers:
        - name: router
          args:
            - route
            {{- if include "baton.configSecret" . }}
            - --config=/etc/baton/baton.toml
            {{- end }}
            {{- include "baton.flags" $router.flags | trim | nindent 12 }}
          # Not /health: while its engines are paused, a router must still queue requests and take /control/resume.
          readinessProbe:
            httpGet: {path: /openapi.json, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
          # SIGTERM closes the port, so it waits until the Service has stopped sending clients here.
          lifecycle:
            preStop:
              exec: {command: [sleep, "5"]}
          {{- include "baton.container" $shared | nindent 10 }}
            - {name: BATON_ENGINE, value: "http://{{ $name }}-engines.{{ .Release.Namespace }}.svc:{{ .Values.port }}"}
            {{- if or (ne $strategy "least-conn") (not (include "baton.configSecret" .)) }}
            - {name: BATON_STRATEGY, value: {{ $strategy }}}
            {{- end }}
            # With an API key, the engines would take all the router's clients for one.
            - name: BATON_ENGINE_KEY
              valueFrom:
                secretKeyRef: {name: {{ include "baton.secret" . | quote }}, key: cluster-key}
      volumes:
        {{- include "baton.volumes" . | nindent 8 }}
        {{- with $router.volumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- include "baton.labels" . | nindent 4 }}
  {{- with .Values.service.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "baton.selector" . | nindent 4 }}
    app.kubernetes.io/component: router
  ports:
    - {name: http, port: {{ .Values.port }}, targetPort: http}
