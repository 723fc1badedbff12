apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "turnstile.metadata" . | nindent 2 }}
data:
  settings.yaml: {{ toYaml .Values.settings | printf "%s\n" | quote }}
