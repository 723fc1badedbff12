{{/* Refuses values that cannot work, where values.schema.json cannot express the rule or would give an unclear error. */}}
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
  {{- fail "With a shared store, several pods run at once and may be on different nodes, so a persistent model cache needs modelCache.accessMode=ReadWriteMany." -}}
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
{{- $exposed := include "turnstile.exposedBy" $ -}}
{{- $header := include "turnstile.ownerHeader" $ -}}
{{- if and $header $exposed -}}
  {{- if not .ownerHeaderSetBy -}}
    {{- fail (printf "owner_header is %s, and a client's own %s would reach the server through %s, so any key holder could name any owner. Say who sets the header: --set ownerHeaderSetBy=proxy if your proxy overwrites it on every request; --set ownerHeaderSetBy=clients if every client may act as any owner; or --set ownerHeaderSetBy=cluster if only callers inside the cluster set it, and the HTTPRoute should remove it from other requests." $header $header $exposed) -}}
  {{- end -}}
  {{- if and (eq .ownerHeaderSetBy "cluster") (ne $exposed "the HTTPRoute") -}}
    {{- fail (printf "With ownerHeaderSetBy=cluster only an HTTPRoute can remove %s, and a client's own header would still reach the server through %s. Expose the server by httpRoute alone, or have your proxy overwrite the header and --set ownerHeaderSetBy=proxy." $header (trimPrefix "the HTTPRoute, " $exposed)) -}}
  {{- end -}}
{{- end -}}

{{- if include "turnstile.tls" $ -}}
  {{- $required := include "turnstile.flagValue" (dict "Values" . "flag" "--ssl-cert-reqs" "least" "--ssl-cert-") | int | eq 2 -}}
  {{- if and $required (not (.tls).clientSecret) -}}
    {{- fail "--ssl-cert-reqs 2 admits only clients with a certificate, and a kubelet's probes have none. Set tls.clientSecret to a Secret with a tls.crt and a tls.key that --ssl-ca-certs accepts." -}}
  {{- end -}}
{{- else if or (.tls).clientSecret (.tls).caConfigMap (.tls).hostname -}}
  {{- fail "The values under tls are for a server that speaks TLS: give --ssl-certfile in extraArgs, or set tls.enabled if that flag is in a --config file." -}}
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
