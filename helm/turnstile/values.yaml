# Required: a Hugging Face model name, or a path in one of extraVolumes.
model: ""
# The name that clients ask for. Empty means the same as `model`.
servedModelName: ""
# More flags for `vllm serve`, with each word as its own entry: ["--max-model-len", "32768"].
extraArgs: []
# Turnstile's settings, as in its YAML file: {history: {tokens: sampled}, max_time: 10m}.
# Do not set store, drain_time, commit_time or rotated_keys here. The chart sets them from store,
# drainSeconds, commitSeconds and apiKeys.rotatedKeys below.
settings: {}
# With settings.owner_header, whoever sets that header chooses whose conversations a request sees. So the chart
# exposes such a server (by httpRoute, ingress or service.type) only once you say here who sets the header:
#   proxy    Your proxy overwrites it on every request.
#   clients  The clients set it, and each of them may act as any owner.
#   cluster  Only callers inside the cluster set it. The HTTPRoute removes it from other requests. An Ingress
#            or an exposed Service cannot do that, so the chart refuses them.
ownerHeaderSetBy: ""

# No image is published. Build the Dockerfile, and name the result here.
image:
  repository: vllm-turnstile
  tag: "" # Empty means the chart's appVersion.
  pullPolicy: IfNotPresent
imagePullSecrets: []

# More than one replica needs a shared store: store.postgresql or store.valkey.
replicaCount: 1

# How long replies in flight may keep running after their pod is told to stop. The chart derives the preStop
# pause and the grace period from it. A pod with nothing in flight exits right after the preStop pause.
drainSeconds: 300
# How long the server keeps trying to store a finished reply while the store is down. A pod that is
# stopping waits for that too, so the grace period includes it.
commitSeconds: 30
# How long a pod may take to download and load the model before it is restarted.
startupSeconds: 1800
# How long the checks of `helm test` may take. Keep it below Helm's own --timeout, 5 minutes by default.
checkSeconds: 120
# This applies only with a shared store. With SQLite, the old pod is stopped before the new one starts.
# maxSurge: 1 starts an extra pod, which needs spare GPUs. If you have none, set maxSurge: 0 and maxUnavailable: 1.
rollingUpdate:
  maxSurge: 1
  maxUnavailable: 0

gpu:
  # The GPUs of each pod; 0 runs on the CPU. It is also the tensor parallel size, unless extraArgs gives a
  # tensor, pipeline or data parallel size.
  # A pod that asks for an accelerator, here or in `resources`, gets the setting cpu_fallback: false.
  count: 1
  resource: nvidia.com/gpu
# CPU and memory. If you set a memory limit, allow for the contents of /dev/shm, and for each API process's
# cache of conversations (settings.store_cache_size, 512 MiB by default).
resources:
  requests:
    cpu: "2"
    memory: 8Gi
# The size of /dev/shm, through which vLLM's processes talk.
shmSize: 8Gi

# The volume for downloaded weights and compiled kernels. By default it is deleted with the pod.
modelCache:
  persistent: false # Create a PersistentVolumeClaim with the values below.
  existingClaim: "" # Or use a claim that exists already.
  size: 100Gi
  storageClass: ""
  accessMode: ReadWriteOnce # With a shared store, several pods run at once, so this must be ReadWriteMany.

# For gated and private models.
huggingFaceToken:
  existingSecret: ""
  key: token
# Without API keys, anyone who can reach the server may use it, and all callers share one owner.
apiKeys:
  existingSecret: ""
  keys: [api-key] # The entries of that Secret. Each holds one API key, and is one owner.
  # The name of another entry of that Secret, which holds {"NEW KEY": "OLD KEY"}. Each new key takes over
  # the conversations of the old key that it replaces.
  rotatedKeys: ""

# Where conversations live: PostgreSQL or Valkey if one is named, and otherwise SQLite on a volume.
store:
  postgresql: # Recommended for production. Set one of existingSecret, url and bundled.enabled.
    existingSecret: "" # A Secret that holds postgresql://USER:PASSWORD@HOST:5432/DATABASE.
    key: url
    url: "" # For a URL with no password in it.
    # One PostgreSQL pod on a volume, with no standby, no backups and no TLS.
    bundled:
      enabled: false
      password: # Required. Any characters will do.
        existingSecret: ""
        key: password
      image: postgres:18 # Keep the major version: PostgreSQL cannot read the data files of another.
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
  enabled: false # Set this if --ssl-certfile is in a --config file, which the chart cannot read.
  # Required with --ssl-cert-reqs 2: a Secret with a client certificate (tls.crt and tls.key). The probes,
  # Prometheus and `helm test` present it to the server.
  clientSecret: ""
  # A ConfigMap with the ca.crt that signed the server's certificate. Prometheus then verifies that
  # certificate, and so does a Gateway, through a BackendTLSPolicy (Gateway API 1.4).
  caConfigMap: ""
  hostname: "" # The name that both expect in the certificate. Empty means SERVICE.NAMESPACE.svc.

service:
  type: ClusterIP # Any other type exposes every route, and only those under /v1 need a key.
  port: 80
  annotations: {}
  # ClientIP sends a client inside the cluster back to the pod that has its KV cache.
  # Gateways and ingress controllers ignore this field: see httpRoute.sessionPersistence and examples/ingress.yaml.
  sessionAffinity: None
  # Adds a second Service, NAME-headless, whose DNS name lists every pod, ready or not. A paused or sleeping
  # pod is not ready and leaves the main Service, so an RL trainer needs this one to find it.
  headless: false

# Gateway API. Exposes /v1 only.
httpRoute:
  enabled: false
  parentRefs: [] # Required: [{name: my-gateway, namespace: gateways}].
  hostnames: []
  annotations: {}
  timeout: 1h # For a whole reply. Envoy's default would close a stream after 15 s.
  # Affinity, such as {type: Cookie, sessionName: turnstile}. Needs the Gateway API's experimental channel.
  sessionPersistence: {}

# An Ingress for any controller. Exposes /v1 only. Set timeouts and body limits with the controller's annotations.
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
  # The pod of `helm test` is always admitted.
  from: []
  # Egress rules. Empty allows all egress. If you give any, the chart adds rules for DNS and the bundled
  # PostgreSQL, and you must allow any other store and the model hub yourself.
  egress: []

# Needs KEDA, a shared store, and a Prometheus that scrapes the pods.
autoscaling:
  enabled: false
  prometheusUrl: ""
  minReplicas: 1
  maxReplicas: 4
  waitingPerReplica: 4 # Scale up when more requests than this are waiting for each replica.
  # A scale-up empties the queue, which on its own would cause a scale-down. So one replica is also kept for
  # every runningPerReplica running requests. Set it a little under what one replica can run at once.
  runningPerReplica: 32
  scaleDownSeconds: 600 # How long demand must stay low before a replica is removed.

monitoring:
  # serviceMonitor and alerts need the Prometheus Operator. Give them the `labels` that your Prometheus selects.
  serviceMonitor:
    enabled: false
    interval: 15s
    labels: {}
  alerts:
    enabled: false
    labels: {}
    # The limits above which an alert fires. docs/deployment.md describes each alert.
    loopShare: 0.02 # The share of replies that loop, and the share whose looping thought is closed.
    cutShare: 0.05 # The share of replies that are cut by a deadline, or by a shutdown.
    # The share of generated tokens in replies that were abandoned or looped, and the share of prompt tokens
    # in requests that were abandoned.
    wastedShare: 0.2
    abortSeconds: 1 # The 95th percentile of the time that an abort takes to free the engine.
    # How long a pod may stay unready. Keep it above drainSeconds, and above a trainer's longest pause or sleep.
    unreadySeconds: 3600
    escapedShare: 0.05 # The share of prompts in which a message spells a control token.
    repairedShare: 0.5 # The number of markers removed from resent replies, divided by the number of prompts.
    fallbackShare: 0.1 # The share of prompts that are not built under the history policy.
    storeShare: 0.8 # The share of the store's capacity that is in use.
    # PostgreSQL, and Valkey with no maxmemory, report no capacity, so give it here, as in 200Gi.
    # For the bundled PostgreSQL, empty means the size of its volume.
    storeCapacity: ""
    storeSeconds: 0.25 # The 95th percentile of the store's latency, for reads and for writes.
  # A ConfigMap for Grafana's sidecar.
  dashboard:
    enabled: false
    labels:
      grafana_dashboard: "1"

env:
  # How long the server keeps an idle connection open, which must be longer than any proxy does. With vLLM's
  # default of 5 s, a proxy may reuse a connection just as the server closes it, and then answer 502.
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
