{{- if .Values.monitoring.dashboard.enabled }}
{{- $release := printf "%s/%s" .Release.Namespace (include "turnstile.name" .) }}
{{- $dashboard := .Files.Get "files/dashboard.json" | mustFromJson }}
{{- /* Grafana needs a distinct uid and title for each release's copy of the dashboard. */}}
{{- $_ := set $dashboard "uid" (sha256sum $release | trunc 16 | printf "turnstile-%s") }}
{{- $_ = set $dashboard "title" (printf "Turnstile (%s)" $release) }}
{{- range $dashboard.templating.list }}
{{- if eq .name "namespace" }}{{ $_ = set . "current" (dict "text" $.Release.Namespace "value" $.Release.Namespace) }}{{ end }}
{{- if eq .name "job" }}{{ $_ = set . "current" (dict "text" (base $release) "value" (base $release)) }}{{ end }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "turnstile.name" . }}-dashboard
  namespace: {{ quote .Release.Namespace }}
  labels:
    {{- include "turnstile.labels" . | nindent 4 }}
    {{- with .Values.monitoring.dashboard.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
data:
  {{ $dashboard.uid }}.json: |
    {{- toPrettyJson $dashboard | nindent 4 }}
{{- end }}
