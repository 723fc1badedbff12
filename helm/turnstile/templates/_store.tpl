{{/*
`helm upgrade --reuse-values` renders with the defaults of the chart that was installed, so any value that an
earlier chart lacked may be absent. The templates read such values with parentheses, `dig` or `hasKey`, which
do not fail on a missing key.
*/}}

{{/* Not empty if the chart runs PostgreSQL. */}}
{{- define "turnstile.bundled" -}}
{{- if ((.Values.store.postgresql).bundled).enabled }}true{{ end -}}
{{- end -}}

{{/* The names of the values that select a shared store and are set, separated by spaces. Empty means SQLite. */}}
{{- define "turnstile.shared" -}}
{{- $given := list -}}
{{- range $kind := list "postgresql" "valkey" -}}
  {{- range $field := list "url" "existingSecret" -}}
    {{- if dig $kind $field "" $.Values.store -}}
      {{- $given = printf "store.%s.%s" $kind $field | append $given -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- if include "turnstile.bundled" . -}}
  {{- $given = append $given "store.postgresql.bundled.enabled" -}}
{{- end -}}
{{- join " " $given -}}
{{- end -}}

{{/* The environment variables with which the server connects to its store. */}}
{{- define "turnstile.storeVariables" -}}
{{- $store := include "turnstile.shared" . | hasPrefix "store.postgresql" | ternary .Values.store.postgresql .Values.store.valkey -}}
- name: TURNSTILE_STORE
{{- if include "turnstile.bundled" . }}
  value: "postgresql://turnstile@{{ include "turnstile.postgresql.name" . }}:{{ int $store.bundled.port }}/turnstile?sslmode=disable"
- name: PGPASSWORD # Not in the URL, where the password would have to be percent-encoded.
  {{- include "turnstile.postgresql.password" . | nindent 2 }}
{{- else if $store.existingSecret }}
  valueFrom:
    secretKeyRef:
      name: {{ quote $store.existingSecret }}
      key: {{ $store.key | default "url" | quote }}
{{- else }}
  value: {{ $store.url | default "sqlite:////var/lib/turnstile/store.db" | quote }}
{{- end }}
{{- end -}}

{{/* The capacity in bytes that the alerts assume for a store that reports none, or 0 if the values give none. */}}
{{- define "turnstile.storeCapacity" -}}
{{- $volume := include "turnstile.bundled" . | empty | ternary "" ((.Values.store.postgresql).bundled).size -}}
{{- $size := .Values.monitoring.alerts.storeCapacity | default $volume | default "0k" -}}
{{- $unit := regexFind "[A-Za-z]+" $size -}}
{{- $bytes := trimSuffix $unit $size | float64 -}}
{{- range until (get (dict "K" 1 "M" 2 "G" 3 "T" 4 "P" 5) (substr 0 1 $unit | upper)) -}}
  {{- $bytes = hasSuffix "i" $unit | ternary 1024 1000 | mulf $bytes -}}
{{- end -}}
{{- int64 $bytes -}}
{{- end -}}

{{/* A StatefulSet's name is limited to 52 characters. A shortened name gets a hash, so that two long names stay distinct. */}}
{{- define "turnstile.postgresql.name" -}}
{{- $name := include "turnstile.name" . -}}
{{- gt (len $name) 41 | ternary (printf "%s-%s" (trunc 32 $name) (sha256sum $name | trunc 8)) $name -}}
-postgresql
{{- end -}}

{{/* The database has its own name label, so the server's Service, PodDisruptionBudget and ServiceMonitor do not select it. */}}
{{- define "turnstile.postgresql.selector" -}}
app.kubernetes.io/name: {{ .Chart.Name }}-postgresql
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "turnstile.postgresql.metadata" -}}
name: {{ include "turnstile.postgresql.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- merge (include "turnstile.postgresql.selector" . | fromYaml) (include "turnstile.labels" . | fromYaml) | toYaml | nindent 2 }}
{{- end -}}

{{- define "turnstile.postgresql.password" -}}
valueFrom:
  secretKeyRef:
    name: {{ quote .Values.store.postgresql.bundled.password.existingSecret }}
    key: {{ quote .Values.store.postgresql.bundled.password.key }}
{{- end -}}
