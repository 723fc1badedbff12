{{/*
The value of the setting `name`, from `env` or else from `settings`, or nothing. As in the server, a variable's
name may be in upper or lower case, and an empty variable is ignored.
*/}}
{{- define "turnstile.setting" -}}
{{- $found := get .Values.settings .name -}}
{{- range $variable, $value := .Values.env -}}
  {{- if and (eq (lower $variable) (print "turnstile_" $.name)) (not (kindIs "invalid" $value)) (toString $value) -}}
    {{- $found = $value -}}
  {{- end -}}
{{- end -}}
{{- if not (kindIs "invalid" $found) }}{{ $found }}{{ end -}}
{{- end -}}

{{/* The value of owner_header, or nothing. One that comes from envFrom is found only if Helm can query the cluster. */}}
{{- define "turnstile.ownerHeader" -}}
{{- $header := include "turnstile.setting" (dict "Values" .Values "name" "owner_header") -}}
{{- if and (not $header) (include "turnstile.exposedBy" .) (not (has .Values.ownerHeaderSetBy (list "proxy" "clients"))) -}}
  {{- range $source := .Values.envFrom -}}
    {{- $kind := hasKey $source "secretRef" | ternary "Secret" "ConfigMap" -}}
    {{- with ($source.secretRef | default $source.configMapRef).name -}}
      {{- range $key, $value := (lookup "v1" $kind $.Release.Namespace .).data -}}
        {{- if eq (print ($source.prefix | default "") $key | lower) "turnstile_owner_header" -}}
          {{- $header = eq $kind "Secret" | ternary (b64dec $value) $value -}}
        {{- end -}}
      {{- end -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- $header -}}
{{- end -}}

{{/* What exposes the server outside the cluster, in words and separated by commas. Empty if nothing does. */}}
{{- define "turnstile.exposedBy" -}}
{{- $ways := list -}}
{{- if .Values.httpRoute.enabled }}{{ $ways = append $ways "the HTTPRoute" }}{{ end -}}
{{- if .Values.ingress.enabled }}{{ $ways = append $ways "the Ingress" }}{{ end -}}
{{- if ne .Values.service.type "ClusterIP" }}{{ $ways = printf "the %s Service" .Values.service.type | append $ways }}{{ end -}}
{{- join ", " $ways -}}
{{- end -}}

{{/* Not empty if the pod asks for a GPU or another accelerator. Network cards are extended resources too, and do not count. */}}
{{- define "turnstile.accelerated" -}}
{{- $accelerator := "^(nvidia|amd)\\.com/|[gthnx]pu|mig-|neuron|gaudi|ascend|mlu|dcu|gcu|spyre|tenstorrent|rebellions|furiosa" -}}
{{- $network := "rdma|sriov|hostdev|mlnx|roce|infiniband|/ib|nic" -}}
{{- if or .Values.gpu.count .Values.resources.claims }}true{{ end -}}
{{- range $amounts := list .Values.resources.limits .Values.resources.requests -}}
  {{- range $resource, $amount := $amounts -}}
    {{- $known := and (regexMatch $accelerator (lower $resource)) (not (regexMatch $network (lower $resource))) -}}
    {{- if and (or $known (eq $resource $.Values.gpu.resource)) (regexMatch "[1-9]" (toString $amount)) }}true{{ end -}}
  {{- end -}}
{{- end -}}
{{- end -}}
