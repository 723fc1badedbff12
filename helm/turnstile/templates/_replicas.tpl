{{/*
The number of replicas that runs now, if an autoscaled Deployment has to state it. Otherwise nothing.

Kubernetes resets the field to 1 when the manifest that set it stops doing so. But a number in the manifest
comes back with every rollback to it, so it is left out wherever that is safe.
*/}}
{{- define "turnstile.keptReplicas" -}}
{{- $name := include "turnstile.name" . -}}
{{- with $live := lookup "apps/v1" "Deployment" .Release.Namespace $name -}}
  {{- /* With client-side apply, what counts is whether the last revision stated it. */ -}}
  {{- $scaler := lookup "keda.sh/v1alpha1" "ScaledObject" $.Release.Namespace $name -}}
  {{- $stated := dig "metadata" "annotations" "turnstile/replicas-kept" "" $scaler -}}
  {{- /* With server-side apply, the field stops being Helm's when the autoscaler first changes it. */ -}}
  {{- $serverSide := dig "metadata" "managedFields" list $scaler | toJson | contains `"operation":"Apply"` -}}
  {{- if and $serverSide (not (hasPrefix "v3." $.Capabilities.HelmVersion.Version)) -}}
    {{- range $live.metadata.managedFields -}}
      {{- $fields := dig "fieldsV1" "f:spec" dict . -}}
      {{- if hasKey $fields "f:selector" }}{{ $stated = hasKey $fields "f:replicas" }}{{ end -}}
    {{- end -}}
  {{- end -}}
  {{- if or $stated (not $scaler) }}{{ int $live.spec.replicas }}{{ end -}}
{{- end -}}
{{- end -}}
