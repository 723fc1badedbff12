{{/*
`helm upgrade --reuse-values` renders with the defaults of the chart that was installed. So a value that
an earlier chart lacked may be absent, and is read with parentheses, `dig` or `hasKey`.
*/}}

{{/* Not empty if the chart runs PostgreSQL. */}}
{{- define "turnstile.bundled" -}}
{{- if ((.Values.store.postgresql).bundled).enabled }}true{{ end -}}
{{- end -}}

{{/* The values that name a store that replicas can share, with spaces between. Empty means SQLite. */}}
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

{{/* The variables that lead the server to its store. */}}
{{- define "turnstile.storeVariables" -}}
{{- $store := include "turnstile.shared" . | hasPrefix "store.postgresql" | ternary .Values.store.postgresql .Values.store.valkey -}}
- name: TURNSTILE_STORE
{{- if include "turnstile.bundled" . }}
  value: "postgresql://turnstile@{{ include "turnstile.postgresql.name" . }}:{{ int $store.bundled.port }}/turnstile?sslmode=disable"
- name: PGPASSWORD # In the URL it would have to be percent-encoded.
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

{{/* The bytes that the alerts allow a store that reports no capacity, or 0. */}}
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

{{/* A StatefulSet's name may have 52 characters. The hash keeps apart two releases that begin alike. */}}
{{- define "turnstile.postgresql.name" -}}
{{- $name := include "turnstile.name" . -}}
{{- gt (len $name) 41 | ternary (printf "%s-%s" (trunc 32 $name) (sha256sum $name | trunc 8)) $name -}}
-postgresql
{{- end -}}

{{/* With a name of its own, so that the server's Service, budget and monitor do not select the database. */}}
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
