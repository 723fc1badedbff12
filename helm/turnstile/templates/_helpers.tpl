{{- define "turnstile.name" -}}
{{- $name := contains .Chart.Name .Release.Name | ternary .Release.Name (printf "%s-%s" .Release.Name .Chart.Name) -}}
{{- .Values.fullnameOverride | default $name | replace "." "-" | trunc 63 | trimSuffix "-" -}}
{{- end -}}

{{- define "turnstile.selector" -}}
app.kubernetes.io/name: {{ .Chart.Name }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "turnstile.labels" -}}
{{ include "turnstile.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ printf "%s-%s" .Chart.Name .Chart.Version | replace "+" "_" }}
{{- end -}}

{{- define "turnstile.metadata" -}}
name: {{ include "turnstile.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "turnstile.labels" . | nindent 2 }}
{{- end -}}

{{- define "turnstile.image" -}}
"{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
{{- end -}}

{{/* With a name of its own, so that the server's Service, budget and Deployment do not select the test's pod. */}}
{{- define "turnstile.check.selector" -}}
app.kubernetes.io/name: {{ .Chart.Name }}-check
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{/* A Service's name may have 63 characters. The hash keeps apart two releases that begin alike. */}}
{{- define "turnstile.headless.name" -}}
{{- $name := include "turnstile.name" . -}}
{{- gt (len $name) 54 | ternary (printf "%s-%s" (trunc 45 $name) (sha256sum $name | trunc 8)) $name -}}
-headless
{{- end -}}

{{/* This release's series, as a ServiceMonitor labels them. */}}
{{- define "turnstile.series" -}}
namespace="{{ .Release.Namespace }}", job="{{ include "turnstile.name" . }}"
{{- end -}}

{{/* A quoted word. `quote` alone would write a million as 1e+06. */}}
{{- define "turnstile.word" -}}
{{- kindIs "string" . | ternary . (toJson .) | quote -}}
{{- end -}}

{{/* The flags in extraArgs, without their values and spelt one way, with spaces between. */}}
{{- define "turnstile.flags" -}}
{{- range .Values.extraArgs -}}
{{- regexFind "^-[^= ]+" (toString .) | replace "_" "-" }} {{ end -}}
{{- end -}}

{{/* The server refuses new requests from SIGTERM on, so proxies get this long to drop the pod first. */}}
{{- define "turnstile.preStopSeconds" -}}
{{- div .Values.drainSeconds 20 | max 5 | min 15 -}}
{{- end -}}

{{- define "turnstile.commitSeconds" -}}
{{- hasKey .Values "commitSeconds" | ternary .Values.commitSeconds 30 | int -}}
{{- end -}}

{{/* Of the last 20 s, the server takes up to 5 to cut what the drain left; the rest is for the engine's exit. */}}
{{- define "turnstile.graceSeconds" -}}
{{- add (include "turnstile.preStopSeconds" .) .Values.drainSeconds (include "turnstile.commitSeconds" .) 20 -}}
{{- end -}}
