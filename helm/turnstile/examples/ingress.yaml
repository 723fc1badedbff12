# Two replicas on one Valkey, behind Traefik.
model: Qwen/Qwen3-8B
replicaCount: 2
apiKeys:
  existingSecret: turnstile-keys
store:
  valkey:
    url: valkey://valkey:6379
ingress:
  enabled: true
  className: traefik
  hosts: [llm.example.com]
  tlsSecret: llm-tls
service:
  annotations:
    # A client that keeps cookies returns to the pod that has its KV cache.
    traefik.ingress.kubernetes.io/service.sticky.cookie: "true"
    traefik.ingress.kubernetes.io/service.sticky.cookie.name: turnstile
