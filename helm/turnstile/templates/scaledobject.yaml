{{- if .Values.autoscaling.enabled }}
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  {{- include "turnstile.metadata" . | nindent 2 }}
  {{- if include "turnstile.keptReplicas" . }}
  annotations:
    turnstile/replicas-kept: "true" # Tells the next upgrade that this revision sets the Deployment's spec.replicas.
  {{- end }}
spec:
  scaleTargetRef:
    name: {{ include "turnstile.name" . }}
  {{- with .Values.autoscaling }}
  minReplicaCount: {{ int .minReplicas }}
  maxReplicaCount: {{ int .maxReplicas }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        # A pod takes minutes to start, and the queue stays deep meanwhile, so add one pod at a time.
        scaleUp:
          policies:
            - {type: Pods, value: 1, periodSeconds: 120}
        scaleDown:
          stabilizationWindowSeconds: {{ int .scaleDownSeconds }}
          policies:
            - {type: Pods, value: 1, periodSeconds: 120}
  triggers:
    {{- range $state, $threshold := dict "waiting" .waitingPerReplica "running" .runningPerReplica }}
    - name: {{ $state }}
      type: prometheus
      metadata:
        serverAddress: {{ quote $.Values.autoscaling.prometheusUrl }}
        query: sum(avg_over_time(vllm:num_requests_{{ $state }}{ {{- include "turnstile.series" $ -}} }[1m]))
        threshold: {{ quote $threshold }}
        ignoreNullValues: "false" # Missing data means that scraping is broken, so do not scale down on it.
    {{- end }}
  {{- end }}
{{- end }}
