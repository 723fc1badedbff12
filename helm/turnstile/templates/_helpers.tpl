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

{{/* The pod of `helm test` has its own name label, so the server's Service, PodDisruptionBudget and Deployment do not select it. */}}
{{- define "turnstile.check.selector" -}}
app.kubernetes.io/name: {{ .Chart.Name }}-check
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{/* A Service's name is limited to 63 characters. A shortened name gets a hash, so that two long names stay distinct. */}}
{{- define "turnstile.headless.name" -}}
{{- $name := include "turnstile.name" . -}}
{{- gt (len $name) 54 | ternary (printf "%s-%s" (trunc 45 $name) (sha256sum $name | trunc 8)) $name -}}
-headless
{{- end -}}

{{/* The PromQL label matchers that select this release's series, as a ServiceMonitor labels them. */}}
{{- define "turnstile.series" -}}
namespace="{{ .Release.Namespace }}", job="{{ include "turnstile.name" . }}"
{{- end -}}

{{/* Any value as a quoted string, for an argument or a variable. `quote` alone would write a million as 1e+06. */}}
{{- define "turnstile.word" -}}
{{- kindIs "string" . | ternary . (toJson .) | quote -}}
{{- end -}}

{{/* The names of the flags in extraArgs, separated by spaces, with hyphens in place of underscores. */}}
{{- define "turnstile.flags" -}}
{{- range .Values.extraArgs -}}
{{- regexFind "^-[^= ]+" (toString .) | replace "_" "-" }} {{ end -}}
{{- end -}}

{{/* The server refuses new requests once it gets SIGTERM. This pause comes first, so that proxies stop routing to the pod. */}}
{{- define "turnstile.preStopSeconds" -}}
{{- div .Values.drainSeconds 20 | max 5 | min 15 -}}
{{- end -}}

{{- define "turnstile.commitSeconds" -}}
{{- hasKey .Values "commitSeconds" | ternary .Values.commitSeconds 30 | int -}}
{{- end -}}

{{/* The grace period. Of its extra 20 s, up to 5 go to cutting replies that outlast the drain, and the rest to the engine's exit. */}}
{{- define "turnstile.graceSeconds" -}}
{{- add (include "turnstile.preStopSeconds" .) .Values.drainSeconds (include "turnstile.commitSeconds" .) 20 -}}
{{- end -}}
