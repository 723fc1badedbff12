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
      # An alert on a share also requires a minimum count, so that one event on a quiet server does not fire it.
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
        - alert: TurnstileThoughtsLoop
          expr: |
            sum by (namespace, job) (increase(turnstile_loops_closed_total{ {{- $ours -}} }[15m])) > 5
            > {{ $limits.loopShare }} * sum by (namespace, job) (increase(turnstile_endings_total{ {{- $ours -}} }[15m]))
          for: 10m
          labels: {severity: info}
          annotations:
            summary: Many thoughts loop and are closed, so their answers rest on unfinished reasoning and no client sees an error.
            action: Compare the clients' temperature and penalties with those that the model card recommends. Greedy decoding makes thoughts loop.
        - alert: TurnstileRepliesCut
          expr: |
            sum by (namespace, job, cause) (increase(turnstile_aborts_total{ {{- $ours }}, cause=~"deadline|shutdown"}[15m])) > 5
            > on (namespace, job) group_left ()
            {{ dig "cutShare" 0.05 $limits }} * sum by (namespace, job) (increase(turnstile_endings_total{ {{- $ours -}} }[15m]))
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: Many replies run out of time and are cut.
            action: See the cause label. For deadline, raise settings.max_time or the max_time that clients send, or add replicas. For shutdown, raise drainSeconds.
        - alert: TurnstileTokensWasted
          expr: |
            sum by (namespace, job) (increase(turnstile_aborted_generated_tokens_total{ {{- $ours }}, cause=~"disconnect|stalled|repetition_detected"}[15m])) > 1000
            > {{ $limits.wastedShare }} * sum by (namespace, job) (increase(vllm:generation_tokens_total{ {{- $ours -}} }[15m]))
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: Many generated tokens go to replies that were abandoned or that looped.
            action: Find the cause on the dashboard. For disconnects, raise the proxy's and the clients' timeouts, or add replicas if the queue is deep.
        - alert: TurnstilePromptsAbandoned
          # A client that leaves before its first token wastes no generated tokens, so the alert above misses it.
          expr: |
            sum by (namespace, job) (increase(turnstile_aborted_prompt_tokens_total{ {{- $ours }}, cause=~"disconnect|stalled"}[15m])) > 100000
            > {{ $limits.wastedShare }} * sum by (namespace, job) (increase(vllm:prompt_tokens_total{ {{- $ours -}} }[15m]))
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: Many prompt tokens belong to requests whose client left.
            action: Compare the time to first token with the proxy's and the clients' timeouts. Add replicas if the queue is deep.
        - alert: TurnstileAbortsSlow
          expr: |
            histogram_quantile(0.95, sum by (namespace, job, pod, le) (rate(turnstile_abort_release_seconds_bucket{ {{- $ours -}} }[15m]))) > {{ dig "abortSeconds" 1 $limits }}
            and sum by (namespace, job, pod) (increase(turnstile_abort_release_seconds_count{ {{- $ours -}} }[15m])) > 20
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: An engine is slow to free aborted requests.
            action: An abort takes effect only after the engine's current step. Shorten the steps with --max-num-batched-tokens, or give the pod more CPU.
        - alert: TurnstileStoreDown
          expr: |
            sum by (namespace, job) (rate(turnstile_store_errors_total{ {{- $ours -}} }[2m])) > 0
          for: 3m
          labels: {severity: critical}
          annotations:
            summary: The conversation store is failing, so requests that need it get 503.
            action: The pod's log names the error. Check that the store is reachable, and that its disk or Valkey's memory has room.
        - alert: TurnstileStoreFilling
          # Every pod reports the same store. A capacity of 0 means that the store reports none.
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
            action: Check the store's disk, CPU and network. If the store is idle, the time is spent in a busy API process, so add replicas or raise --api-server-count.
        - alert: TurnstileEngineStuck
          # This counts the kubelet's failed liveness probes. Their series first appears at the first failure,
          # and disappears with the restart that follows. `increase` misses a series' first sample, so the
          # second clause finds a series that did not exist 10 minutes ago.
          expr: |
            sum by (namespace, job, pod) (
              increase(http_requests_total{ {{- $ours }}, handler="/live", status="5xx"}[10m]) > 0
              or max_over_time(http_requests_total{ {{- $ours }}, handler="/live", status="5xx"}[10m])
              unless http_requests_total{ {{- $ours }}, handler="/live", status="5xx"} offset 10m
            )
          labels: {severity: critical}
          annotations:
            summary: An engine has stopped answering.
            action: Kubernetes restarts it. Read kubectl logs --previous for CUDA or NCCL errors, and cordon the node if it happens there again.
        - alert: TurnstileNotReady
          # A paused or sleeping engine is alive, so nothing restarts it.
          expr: |
            sum by (namespace, job, pod) (rate(http_requests_total{ {{- $ours }}, handler="/ready", status="5xx"}[2m])) > 0
            unless sum by (namespace, job, pod) (rate(http_requests_total{ {{- $ours }}, handler="/ready", status="2xx"}[2m])) > 0
          for: {{ dig "unreadySeconds" 3600 $limits | int }}s
          labels: {severity: warning}
          annotations:
            summary: A pod has been out of the Service for a long time.
            action: The pod's /ready says why. If it is paused or sleeping and its trainer is gone, POST /resume or /wake_up to the pod.
        - alert: TurnstileControlTokensInPrompts
          expr: |
            sum by (namespace, job) (increase(turnstile_escaped_prompts_total{ {{- $ours -}} }[15m])) > 5
            > {{ dig "escapedShare" 0.05 $limits }} * sum by (namespace, job) (increase(turnstile_prompt_cached_ratio_count{ {{- $ours -}} }[15m]))
          for: 10m
          labels: {severity: info}
          annotations:
            summary: Many chats spell the model's control tokens, which are kept as text.
            action: Look for a client that applies the chat template itself, which should use /v1/completions, or for text that tries to forge a turn.
        - alert: TurnstileMarkersResent
          expr: |
            sum by (namespace, job) (increase(turnstile_markers_repaired_total{ {{- $ours -}} }[15m])) > 5
            > {{ dig "repairedShare" 0.5 $limits }} * sum by (namespace, job) (increase(turnstile_prompt_cached_ratio_count{ {{- $ours -}} }[15m]))
          for: 10m
          labels: {severity: info}
          annotations:
            summary: Many resent replies end in a marker, which is removed.
            action: Look for a client that asks for include_stop_str_in_output or turns off skip_special_tokens, and then resends the reply with its markers.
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
