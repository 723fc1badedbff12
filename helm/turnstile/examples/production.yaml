# Four GPUs for each replica, scaled by KEDA, behind a Gateway, and watched by kube-prometheus-stack.
model: deepseek-ai/DeepSeek-R1-Distill-Llama-70B
servedModelName: llama
extraArgs: [--reasoning-parser, deepseek_r1]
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
  loop_in_reasoning: close # Ends a looping thought so that the model answers. Needs --reasoning-parser.
modelCache:
  persistent: true
  size: 300Gi
  accessMode: ReadWriteMany
huggingFaceToken:
  existingSecret: hugging-face
apiKeys:
  existingSecret: turnstile-keys
  keys: [web, batch]
# For a new installation, prefer `postgresql: {existingSecret: postgresql}`. Then allow egress to port 5432
# below, and give the size of its disk in monitoring.alerts.storeCapacity.
store:
  valkey:
    existingSecret: valkey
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
    - ports: [{port: 443}, {port: 6379}]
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
    labels: {release: kube-prometheus-stack}
  dashboard:
    enabled: true
