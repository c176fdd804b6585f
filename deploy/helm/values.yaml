image:
  # No image is published: build deploy/Dockerfile, push it, and name it here.
  repository: ""
  tag: ""  # default: the chart's appVersion
  pullPolicy: IfNotPresent
  pullSecrets: []

# A Hugging Face name, REPO:FILE.gguf, or a path in one of the engines' volumes.
model: HuggingFaceTB/SmolLM2-135M-Instruct

# In place of `model`: the text of a config file, with models, keys and flags (--set-file config=team.toml).
# The engines and the router both get it, from a Secret. A change restarts them.
config: ""
configSecret: ""  # or a Secret of yours, which has the file as baton.toml

keys:
  # A Secret of yours with cluster-key and, optionally, api-key and hf-token. It replaces the three values below.
  existingSecret: ""
  cluster: ""  # default: a random one, which upgrades keep
  api: ""  # default: clients need none
  hfToken: ""  # for gated models

port: 8000
drainSeconds: 30  # what running requests get when their pod stops

service:
  type: ClusterIP
  annotations: {}

# Only this release's pods may connect to its engines.
networkPolicy: true

router:
  replicas: 1  # each counts its own --max-conns and --queue
  # Flags of `baton route`, such as {max-conns: 8}. With a prefill pool, the strategy defaults to disaggregated.
  flags: {}
  resources:
    requests: {cpu: 500m, memory: 256Mi}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  podAnnotations: {}
  env: []
  volumes: []
  volumeMounts: []

engines:
  replicas: 2
  role: both
  # Flags of `baton serve`, such as {quantize: int8, sampling-defaults: {top_p: 0.9}}.
  flags: {}
  gpus: 0  # for each pod, which runs one engine on each; needs an image built with EXTRAS=gpu
  # The CPU request is the number of threads, and the memory limit bounds the KV cache.
  resources:
    requests: {cpu: 2, memory: 4Gi}
    limits: {memory: 4Gi}
  startupSeconds: 1800  # to download and load the model
  # Each pod has its own copy of the model, and of the weights as it has prepared them.
  cache:
    persistent: true  # a ReadWriteOnce claim; false is an emptyDir, which a new pod fills again
    size: 20Gi
    storageClass: ""  # default: the cluster's
  nodeSelector: {}
  tolerations: []
  affinity: {}
  podAnnotations: {}
  env: []
  volumes: []
  volumeMounts: []

# Empty: the engines are all alike. Otherwise each entry is a pool, whose settings are laid over `engines`:
#
# pools:
#   prefill: {role: prefill, replicas: 1}
#   decode: {role: decode, replicas: 3, nodeSelector: {pool: large-memory}}
pools: {}
