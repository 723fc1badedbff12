{{/* What the schema cannot say, or cannot say in a sentence. */}}
{{- define "turnstile.checks" -}}
{{- $shared := include "turnstile.shared" . -}}
{{- $flags := include "turnstile.flags" . | splitList " " -}}
{{- with .Values -}}

{{- if not .model -}}
  {{- fail "Name the model to serve, as in --set model=Qwen/Qwen3-8B." -}}
{{- end -}}

{{- if and (or (gt (int .replicaCount) 1) .autoscaling.enabled) (not $shared) -}}
  {{- fail "Replicas cannot share SQLite, so replicaCount above 1 or autoscaling needs a Valkey URL or a PostgreSQL: set store.valkey or store.postgresql." -}}
{{- end -}}
{{- if contains " " $shared -}}
  {{- fail (printf "Set %s, not both." (slice (splitList " " $shared) 0 2 | join " or ")) -}}
{{- end -}}
{{- if and (include "turnstile.bundled" $) (not .store.postgresql.bundled.password.existingSecret) -}}
  {{- fail "The bundled PostgreSQL needs a password: set store.postgresql.bundled.password.existingSecret." -}}
{{- end -}}
{{- if and .apiKeys.rotatedKeys (not .apiKeys.existingSecret) -}}
  {{- fail "apiKeys.rotatedKeys names an entry of a Secret: set apiKeys.existingSecret." -}}
{{- end -}}
{{- if has .apiKeys.rotatedKeys .apiKeys.keys -}}
  {{- fail "apiKeys.rotatedKeys names an entry that is also in apiKeys.keys." -}}
{{- end -}}
{{- if and $shared .modelCache.persistent (not .modelCache.existingClaim) (ne .modelCache.accessMode "ReadWriteMany") -}}
  {{- fail "With a shared store, pods overlap and may be on different nodes, so a persistent model cache needs modelCache.accessMode=ReadWriteMany." -}}
{{- end -}}

{{- if .autoscaling.enabled -}}
  {{- if not .autoscaling.prometheusUrl -}}
    {{- fail "Autoscaling reads the queue depth from Prometheus: set autoscaling.prometheusUrl." -}}
  {{- end -}}
  {{- if gt (int .autoscaling.minReplicas) (int .autoscaling.maxReplicas) -}}
    {{- fail "autoscaling.minReplicas is above autoscaling.maxReplicas." -}}
  {{- end -}}
{{- end -}}
{{- if and .httpRoute.enabled (not .httpRoute.parentRefs) -}}
  {{- fail "An HTTPRoute needs a Gateway: set httpRoute.parentRefs." -}}
{{- end -}}
{{- if and (has "--disable-log-stats" $flags) (or .autoscaling.enabled .monitoring.alerts.enabled) -}}
  {{- fail "--disable-log-stats turns off the metrics that autoscaling and the alerts read." -}}
{{- end -}}

{{- range $flag, $value := dict "--model" "model" "--host" "host" "--port" "port" "--shutdown-timeout" "drainSeconds" "--api-key" "apiKeys" -}}
  {{- if has $flag $flags -}}
    {{- fail (printf "Set %s instead of %s in extraArgs." $value $flag) -}}
  {{- end -}}
{{- end -}}
{{- range $key, $value := dict "store" "store" "drain_time" "drainSeconds" "commit_time" "commitSeconds" "rotated_keys" "apiKeys.rotatedKeys" -}}
  {{- if hasKey $.Values.settings $key -}}
    {{- fail (printf "Set %s instead of settings.%s." $value $key) -}}
  {{- end -}}
{{- end -}}
{{- if hasKey .settings "encryption_keys" -}}
  {{- fail "Give TURNSTILE_ENCRYPTION_KEYS from a Secret, with envFrom, instead of settings.encryption_keys." -}}
{{- end -}}
{{- range $name, $value := dict "TURNSTILE_STORE" "store" "TURNSTILE_DRAIN_TIME" "drainSeconds" "TURNSTILE_COMMIT_TIME" "commitSeconds" "TURNSTILE_ROTATED_KEYS" "apiKeys.rotatedKeys" "TURNSTILE_CONFIG" "settings" "VLLM_API_KEY" "apiKeys" "HF_TOKEN" "huggingFaceToken" -}}
  {{- if hasKey $.Values.env $name -}}
    {{- fail (printf "Set %s instead of env.%s." $value $name) -}}
  {{- end -}}
{{- end -}}

{{- end -}}
{{- end -}}
