# Two replicas on a PostgreSQL that the chart runs. First:
#   kubectl create secret generic postgresql --from-literal=password="$(openssl rand -hex 32)"
model: Qwen/Qwen3-8B
replicaCount: 2
apiKeys:
  existingSecret: turnstile-keys
store:
  postgresql:
    bundled:
      enabled: true
      password:
        existingSecret: postgresql
