# Required: a Hugging Face model name, or a path in one of extraVolumes.
model: ""
# The name that clients ask for. Empty means the same as `model`.
servedModelName: ""
# More flags of `vllm serve`, one word an entry: ["--max-model-len", "32768"].
extraArgs: []
# Turnstile's settings, as in its YAML file: {history: {tokens: sampled}, max_time: 10m}.
# store, drain_time, commit_time and rotated_keys have values of their own below.
settings: {}
# With settings.owner_header, whoever sets that header chooses whose conversations a request sees. To expose
# the server then, by httpRoute, ingress or service.type, say who does:
#   proxy    Your proxy overwrites it on every request.
#   clients  The clients do, and each may act as any owner.
#   cluster  Only callers inside the cluster do. The HTTPRoute removes it; an Ingress cannot.
ownerHeaderSetBy: ""

# No image is published. Build the Dockerfile, and name the result here.
image:
  repository: vllm-turnstile
  tag: "" # Empty means the chart's appVersion.
  pullPolicy: IfNotPresent
imagePullSecrets: []

# More than one needs a shared store: store.postgresql or store.valkey.
replicaCount: 1

# How long replies in flight may run on once their pod is told to stop. The preStop pause and the
# grace period follow from it. A pod with nothing in flight does not wait.
drainSeconds: 300
# How long the server keeps trying to store a finished reply while the store is down. A pod that is
# stopping waits for that too, so the grace period includes it.
commitSeconds: 30
# How long a pod may take to download and load the model before it is restarted.
startupSeconds: 1800
# The most that the checks of `helm test` may take. Keep it below Helm's own --timeout, 5 minutes by default.
checkSeconds: 120
# With a shared store only; SQLite's one pod is stopped before the next starts. A surge needs a pod's
# worth of spare GPUs. Without them, set maxSurge: 0 and maxUnavailable: 1.
rollingUpdate:
  maxSurge: 1
  maxUnavailable: 0

gpu:
  # For each pod. Also the tensor parallel size, unless extraArgs gives a parallel size. 0 runs on CPU.
  # A pod that asks for an accelerator, here or in `resources`, gets the setting cpu_fallback: false.
  count: 1
  resource: nvidia.com/gpu
# CPU and memory. What /dev/shm holds counts against a memory limit, and so does each API process's
# cache of conversations: settings.store_cache_size, 512 MiB by default.
resources:
  requests:
    cpu: "2"
    memory: 8Gi
# The size of /dev/shm, through which vLLM's processes talk.
shmSize: 8Gi

# Weights and compiled kernels. By default they last as long as the pod.
modelCache:
  persistent: false # Make a claim with the settings below.
  existingClaim: "" # Or use this one.
  size: 100Gi
  storageClass: ""
  accessMode: ReadWriteOnce # With a shared store, pods overlap, so a claim has to be ReadWriteMany.

# For gated and private models.
huggingFaceToken:
  existingSecret: ""
  key: token
# Without these, whoever reaches the server may use it, and all share one owner.
apiKeys:
  existingSecret: ""
  keys: [api-key] # The entries of that Secret. Each holds one API key, and is one owner.
  # Another entry of it, which holds {"NEW KEY": "OLD KEY"}. A new key owns its old key's conversations.
  rotatedKeys: ""

# Where conversations live: PostgreSQL or Valkey if one is named, and otherwise SQLite on a volume.
store:
  postgresql: # Recommended for production. Set one of existingSecret, url and bundled.enabled.
    existingSecret: "" # Holds postgresql://USER:PASSWORD@HOST:5432/DATABASE.
    key: url
    url: "" # For a URL with no password in it.
    # One PostgreSQL pod on a volume, with no standby, no backups and no TLS.
    bundled:
      enabled: false
      password: # Required. Any characters will do.
        existingSecret: ""
        key: password
      image: postgres:18 # Another major version cannot open the volume.
      size: 50Gi
      storageClass: ""
      port: 5432
      settings: # As in postgresql.conf.
        max_connections: 200 # Each API process uses up to 20.
        shared_buffers: 256MB
      resources:
        requests:
          cpu: 500m
          memory: 1Gi
      podSecurityContext: # 999 is the image's user postgres.
        runAsNonRoot: true
        runAsUser: 999
        runAsGroup: 999
        fsGroup: 999
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      priorityClassName: ""
      nodeSelector: {}
      tolerations: []
      affinity: {}
  valkey:
    url: "" # valkey://HOST:6379, redis://..., or valkeys:// and rediss:// for TLS.
    existingSecret: "" # Instead of url, when the URL holds a password.
    key: url
  sqlite:
    existingClaim: ""
    size: 10Gi
    storageClass: "" # Block storage: SQLite cannot share its log over NFS.

# What the server listens on in its pod. Use "::" in an IPv6 cluster.
host: 0.0.0.0
port: 8000
# With --ssl-certfile in extraArgs, the probes, the ServiceMonitor, the routes and `helm test` use TLS.
tls:
  enabled: false # Set it if that flag is in a --config file, which the chart cannot read.
  # Required with --ssl-cert-reqs 2: a Secret with the tls.crt and tls.key that the probes, Prometheus
  # and `helm test` give.
  clientSecret: ""
  # A ConfigMap whose ca.crt signed the server's certificate. Prometheus then verifies it, and so does a
  # Gateway, through a BackendTLSPolicy (Gateway API 1.4).
  caConfigMap: ""
  hostname: "" # The name that they expect in it. Empty means SERVICE.NAMESPACE.svc.

service:
  type: ClusterIP # Any other type exposes every route, and only those under /v1 need a key.
  port: 80
  annotations: {}
  # ClientIP sends a client inside the cluster back to the pod that has its KV cache.
  # Gateways and ingress controllers bypass it: see httpRoute.sessionPersistence and examples/ingress.yaml.
  sessionAffinity: None
  # A second Service, NAME-headless, whose DNS name lists every pod, ready or not. A paused or sleeping pod
  # leaves the first, so this is how a trainer finds it.
  headless: false

# Gateway API. Exposes /v1 only.
httpRoute:
  enabled: false
  parentRefs: [] # Required: [{name: my-gateway, namespace: gateways}].
  hostnames: []
  annotations: {}
  timeout: 1h # For a whole reply. Left to itself, Envoy would cut a stream at 15 s.
  # Affinity, such as {type: Cookie, sessionName: turnstile}. Needs the Gateway API's experimental channel.
  sessionPersistence: {}

# For any controller. Exposes /v1 only. Timeouts and body limits are the controller's own annotations.
ingress:
  enabled: false
  className: ""
  hosts: [] # Empty means any host.
  tlsSecret: ""
  annotations: {}

podDisruptionBudget:
  enabled: true
  maxUnavailable: 1

networkPolicy:
  enabled: false
  # The peers that may connect: name the ingress controller and Prometheus. Empty means this namespace.
  # The pod of `helm test` always may.
  from: []
  # Egress rules. Empty allows all; otherwise DNS and the bundled PostgreSQL are added, and any
  # other store and the model hub are up to you.
  egress: []

# Needs KEDA, a shared store, and a Prometheus that scrapes the pods.
autoscaling:
  enabled: false
  prometheusUrl: ""
  minReplicas: 1
  maxReplicas: 4
  waitingPerReplica: 4 # Scale up when the queue is deeper than this.
  # Keep a replica for each so many running requests, or an empty queue would undo each scale-up.
  # Set it a little under what one replica runs at once.
  runningPerReplica: 32
  scaleDownSeconds: 600 # How long demand must stay low first.

monitoring:
  # These two need the Prometheus Operator. `labels` are what your Prometheus selects them by.
  serviceMonitor:
    enabled: false
    interval: 15s
    labels: {}
  alerts:
    enabled: false
    labels: {}
    loopShare: 0.02 # Of replies.
    cutShare: 0.05 # Of replies.
    wastedShare: 0.2 # Of generated tokens, and of prompt tokens.
    abortSeconds: 1 # For the 95th percentile of the time to free the engine.
    unreadySeconds: 3600 # Longer than a drain, and than you leave an engine paused or asleep.
    escapedShare: 0.05 # Of prompts.
    repairedShare: 0.5 # Markers for each prompt.
    fallbackShare: 0.1 # Of prompts.
    storeShare: 0.8 # Of the store's capacity.
    # The capacity of a store that reports none, such as 200Gi: PostgreSQL, or Valkey with no maxmemory.
    # For the bundled PostgreSQL, empty means the size of its volume.
    storeCapacity: ""
    storeSeconds: 0.25 # For the 95th percentile of reads, and of writes.
  # A ConfigMap for Grafana's sidecar.
  dashboard:
    enabled: false
    labels:
      grafana_dashboard: "1"

env:
  # Longer than proxies keep an idle connection. At vLLM's 5 s, one may reuse it as it closes, and answer 502.
  VLLM_HTTP_TIMEOUT_KEEP_ALIVE: "3700"
envFrom: []
extraVolumes: []
extraVolumeMounts: []

# These meet the "restricted" Pod Security Standard. 2000:0 is the vLLM image's unprivileged user.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 2000
  runAsGroup: 0
  fsGroup: 2000
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile:
    type: RuntimeDefault
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]

fullnameOverride: ""
serviceAccountName: ""
runtimeClassName: ""
priorityClassName: ""
podAnnotations: {}
podLabels: {}
nodeSelector: {}
tolerations: []
affinity: {}
topologySpreadConstraints: []
