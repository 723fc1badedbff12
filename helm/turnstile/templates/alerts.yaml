{{- if .Values.monitoring.alerts.enabled }}
{{- $ours := include "turnstile.series" . }}
{{- $limits := .Values.monitoring.alerts }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "turnstile.metadata" . | nindent 2 }}
    {{- with .Values.monitoring.alerts.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  groups:
    - name: turnstile
      # Each share also needs a least count, so that one event on a quiet server alerts nobody.
      rules:
        - alert: TurnstileRepliesLoop
          expr: |
            sum by (namespace, job) (increase(turnstile_loops_total{ {{- $ours -}} }[15m])) > 5
            > {{ $limits.loopShare }} * sum by (namespace, job) (increase(turnstile_endings_total{ {{- $ours -}} }[15m]))
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: Many replies repeat themselves until the loop guard finds them.
            action: Check the end of turn in GET /v1/turnstile/profile, then the chat template and the clients' sampling settings.
        - alert: TurnstileTokensWasted
          expr: |
            sum by (namespace, job) (increase(turnstile_aborted_generated_tokens_total{ {{- $ours }}, cause=~"disconnect|stalled|repetition_detected"}[15m])) > 1000
            > {{ $limits.wastedShare }} * sum by (namespace, job) (increase(vllm:generation_tokens_total{ {{- $ours -}} }[15m]))
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: Many generated tokens go to replies that were abandoned or that looped.
            action: Find the cause on the dashboard. For disconnects, raise the proxy's and the clients' timeouts, or add replicas if the queue is deep.
        - alert: TurnstileStoreDown
          expr: |
            sum by (namespace, job) (rate(turnstile_store_errors_total{ {{- $ours -}} }[2m])) > 0
          for: 3m
          labels: {severity: critical}
          annotations:
            summary: The conversation store is failing, so requests that need it get 503.
            action: The pod's log names the error. Check that the store is reachable, and that its disk or Valkey's memory has room.
        - alert: TurnstileStoreFilling
          # Every pod reports the same store. A capacity of 0 means that the store cannot tell.
          expr: |
            max by (namespace, job) (turnstile_store_size_bytes{ {{- $ours -}} })
            / max by (namespace, job) (
              turnstile_store_capacity_bytes{ {{- $ours -}} } > 0
              or turnstile_store_capacity_bytes{ {{- $ours -}} } + {{ include "turnstile.storeCapacity" . }} > 0
            ) > {{ dig "storeShare" 0.8 $limits }}
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: The conversation store is nearly full. Once it is, requests that store a turn are refused.
            action: Give it more disk or memory, or shorten settings.store_ttl. After growing an external PostgreSQL's disk, raise monitoring.alerts.storeCapacity.
        - alert: TurnstileStoreSlow
          expr: |
            histogram_quantile(0.95, sum by (namespace, job, operation, le) (rate(turnstile_store_latency_seconds_bucket{ {{- $ours -}} }[15m]))) > {{ dig "storeSeconds" 0.25 $limits }}
            and sum by (namespace, job, operation) (increase(turnstile_store_latency_seconds_count{ {{- $ours -}} }[15m])) > 100
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: Many calls to the conversation store are slow, which delays the start and the end of each stored turn.
            action: Check the store's disk, CPU and network. If it is idle, the time is spent in a busy API process, so add replicas or raise --api-server-count.
        - alert: TurnstileEngineStuck
          # The kubelet's probes are the signal. Their series is born at the first failure, which `increase`
          # misses, and goes with the restart that follows.
          expr: |
            sum by (namespace, job, pod) (
              increase(http_requests_total{ {{- $ours }}, handler="/live", status="5xx"}[10m]) > 0
              or max_over_time(http_requests_total{ {{- $ours }}, handler="/live", status="5xx"}[10m])
              unless http_requests_total{ {{- $ours }}, handler="/live", status="5xx"} offset 10m
            )
          labels: {severity: critical}
          annotations:
            summary: An engine had work and stopped answering.
            action: Kubernetes restarts it. Read kubectl logs --previous for CUDA or NCCL errors, and cordon the node if it happens there again.
        - alert: TurnstileHistoryFallsBack
          expr: |
            sum by (namespace, job, reason) (increase(turnstile_history_fallbacks_total{ {{- $ours -}} }[15m])) > 5
            > on (namespace, job) group_left ()
            {{ $limits.fallbackShare }} * sum by (namespace, job) (increase(turnstile_prompt_cached_ratio_count{ {{- $ours -}} }[15m]))
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: Many prompts are not built under the history policy, and may miss the KV cache.
            action: See the reason label. For no_note and ambiguous, check that the store keeps its data and that clients resend replies unchanged.
{{- end }}
