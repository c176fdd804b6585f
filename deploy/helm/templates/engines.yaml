{{- $name := include "baton.name" . }}
{{- range $pool, $overrides := .Values.pools | default (dict "engine" dict) }}
{{- $engines := mergeOverwrite (deepCopy $.Values.engines) (deepCopy $overrides) }}
{{- $cache := dict "name" "cache" "mountPath" "/cache" }}
{{- $_ := set $engines "volumeMounts" (prepend ($engines.volumeMounts | default list) $cache) }}
{{- if $engines.gpus }}
{{- $_ := mergeOverwrite $engines (dict "resources" (dict "limits" (dict "nvidia.com/gpu" $engines.gpus))) }}
{{- end }}
{{- $shared := dict "root" $ "pod" $engines }}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}-{{ $pool }}
  labels: {{- include "baton.labels" $ | nindent 4 }}
spec:
  replicas: {{ $engines.replicas }}
  serviceName: {{ $name }}-engines
  podManagementPolicy: Parallel
  minReadySeconds: 10  # so that routers have found a new pod before an upgrade stops the next
  selector:
    matchLabels:
      {{- include "baton.selector" $ | nindent 6 }}
      baton/pool: {{ quote $pool }}
  template:
    metadata:
      labels:
        {{- include "baton.labels" $ | nindent 8 }}
        app.kubernetes.io/component: engine
        baton/pool: {{ quote $pool }}
      annotations: {{- include "baton.annotations" $shared | nindent 8 }}
    spec:
      {{- include "baton.pod" $shared | nindent 6 }}
      # An engine drains twice: first what routers sent it, then its own clients.
      terminationGracePeriodSeconds: {{ add (mul 2 $.Values.drainSeconds) 15 }}
      containers:
        - name: engine
          args:
            - serve
            {{- if include "baton.configSecret" $ }}
            - --config=/etc/baton/baton.toml
            {{- else }}
            - {{ quote $.Values.model }}
            {{- end }}
            {{- include "baton.flags" $engines.flags | trim | nindent 12 }}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: {{ div $engines.startupSeconds 2 | max 1 }}
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
          {{- include "baton.container" $shared | nindent 10 }}
            - {name: BATON_ROLE, value: {{ $engines.role }}}
            - name: BATON_ADVERTISE_HOST
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            {{- if $engines.gpus }}
            - {name: BATON_DEVICE, value: cuda}
            - {name: BATON_ENGINES, value: {{ quote $engines.gpus }}}
            {{- else if dig "resources" "requests" "cpu" "" $engines }}
            - name: BATON_THREADS
              valueFrom:
                resourceFieldRef: {resource: requests.cpu}
            {{- end }}
            - {name: HOME, value: /cache}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: {{ include "baton.secret" $ | quote }}, key: hf-token, optional: true}
      volumes:
        {{- include "baton.volumes" $ | nindent 8 }}
        {{- with $engines.volumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
  {{- if not $engines.cache.persistent }}
        - {name: cache, emptyDir: {sizeLimit: {{ quote $engines.cache.size }}}}
  {{- else }}
  volumeClaimTemplates:
    - metadata: {name: cache}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with $engines.cache.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ quote $engines.cache.size }}}
  {{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}-{{ $pool }}
  labels: {{- include "baton.labels" $ | nindent 4 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      {{- include "baton.selector" $ | nindent 6 }}
      baton/pool: {{ quote $pool }}
{{- end }}
