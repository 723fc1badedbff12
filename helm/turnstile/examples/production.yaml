# Four GPUs a replica, on PostgreSQL, scaled by KEDA, behind a Gateway, and watched by kube-prometheus-stack.
model: meta-llama/Llama-3.3-70B-Instruct
servedModelName: llama
gpu:
  count: 4
resources:
  requests:
    cpu: "16"
    memory: 96Gi
tolerations:
  - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
settings:
  max_time: 5m # No longer than drainSeconds, so that no rollout cuts a reply.
  store_ttl: 7d
  store_cache_size: 2GiB
modelCache:
  persistent: true
  size: 300Gi
  accessMode: ReadWriteMany
huggingFaceToken:
  existingSecret: hugging-face
apiKeys:
  existingSecret: turnstile-keys
  keys: [web, batch]
store:
  postgresql:
    existingSecret: postgresql # Its entry `url` leads to a managed database, or to an operator's.
httpRoute:
  enabled: true
  parentRefs:
    - {name: public, namespace: gateways}
  hostnames: [llm.example.com]
networkPolicy:
  enabled: true
  from:
    - namespaceSelector:
        matchExpressions:
          - {key: kubernetes.io/metadata.name, operator: In, values: [gateways, monitoring]}
  egress:
    - ports: [{port: 443}, {port: 5432}]
autoscaling:
  enabled: true
  prometheusUrl: http://prometheus-operated.monitoring:9090
  minReplicas: 2
  maxReplicas: 6
monitoring:
  serviceMonitor:
    enabled: true
    labels: {release: kube-prometheus-stack}
  alerts:
    enabled: true
    storeCapacity: 200Gi # The database's disk, which PostgreSQL does not report.
    labels: {release: kube-prometheus-stack}
  dashboard:
    enabled: true
