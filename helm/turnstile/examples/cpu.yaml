# For trying the chart on a cluster with no GPU.
model: HuggingFaceTB/SmolLM2-135M-Instruct
gpu:
  count: 0
resources:
  requests:
    cpu: "2"
    memory: 4Gi
shmSize: 1Gi
