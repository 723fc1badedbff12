{{/*
The value for spec.replicas of an autoscaled Deployment: the number that is running now, or nothing.

The field is best left to the autoscaler, because a number in a revision's manifest comes back with every
rollback to that revision. But if Helm set the field and then leaves it out, Kubernetes resets it to 1.
So the manifest repeats the running number for as long as leaving it out would cause that reset.
*/}}
{{- define "turnstile.keptReplicas" -}}
{{- $name := include "turnstile.name" . -}}
{{- with $live := lookup "apps/v1" "Deployment" .Release.Namespace $name -}}
  {{- /* With client-side apply, the reset happens if the last revision set the field. Its ScaledObject records that. */ -}}
  {{- $scaler := lookup "keda.sh/v1alpha1" "ScaledObject" $.Release.Namespace $name -}}
  {{- $stated := dig "metadata" "annotations" "turnstile/replicas-kept" "" $scaler -}}
  {{- /* With server-side apply, it happens while Helm owns the field, which is until the autoscaler first changes it. */ -}}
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
