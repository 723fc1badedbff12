{{/*
The last value that extraArgs gives to `flag`. vLLM also accepts a flag with underscores, or abbreviated;
`least` is the shortest abbreviation to recognize.
*/}}
{{- define "turnstile.flagValue" -}}
{{- $found := "" -}}
{{- $words := append (toStrings .Values.extraArgs) "" -}}
{{- range $index, $word := initial $words -}}
  {{- $parts := splitn "=" 2 $word -}}
  {{- $given := replace "_" "-" $parts._0 -}}
  {{- if and (hasPrefix $.least $given) (hasPrefix $given $.flag) -}}
    {{- $found = contains "=" $word | ternary $parts._1 (index $words (add1 $index)) -}}
  {{- end -}}
{{- end -}}
{{- $found -}}
{{- end -}}

{{/* Not empty if the server speaks TLS. */}}
{{- define "turnstile.tls" -}}
{{- if or (.Values.tls).enabled (include "turnstile.flagValue" (dict "Values" .Values "flag" "--ssl-certfile" "least" "--ssl-certf")) }}true{{ end -}}
{{- end -}}

{{- define "turnstile.scheme" -}}
http{{ if include "turnstile.tls" . }}s{{ end }}
{{- end -}}

{{- define "turnstile.tlsHostname" -}}
{{- (.Values.tls).hostname | default (printf "%s.%s.svc" (include "turnstile.name" .) .Release.Namespace) -}}
{{- end -}}

{{/*
A probe's action, given a list of the root context and a path. A kubelet cannot present a client certificate,
so if the server requires one, the probe runs files/probe.py inside the pod.
*/}}
{{- define "turnstile.probe" -}}
{{- $path := last . -}}
{{- with first . -}}
{{- if (.Values.tls).clientSecret -}}
{{- $host := get (dict "0.0.0.0" "127.0.0.1" "::" "::1") .Values.host | default .Values.host -}}
exec:
  command: {{ list "python3" "-I" "-S" "-c" (.Files.Get "files/probe.py") $host (int .Values.port | toString) $path "/etc/turnstile-client" | toJson }}
{{- else -}}
httpGet: {path: {{ $path }}, port: http{{ if include "turnstile.tls" . }}, scheme: HTTPS{{ end }}}
{{- end -}}
{{- end -}}
{{- end -}}
