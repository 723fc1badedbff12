# One GPU, with conversations in SQLite and the weights on a volume.
model: Qwen/Qwen3-8B
extraArgs: [--reasoning-parser, qwen3, --max-model-len, "32768"]
apiKeys:
  existingSecret: turnstile-keys
modelCache:
  persistent: true
  size: 50Gi
