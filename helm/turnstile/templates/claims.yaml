{{- if not (or (include "turnstile.shared" .) .Values.store.sqlite.existingClaim) }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ include "turnstile.name" . }}-store
  namespace: {{ quote .Release.Namespace }}
  labels:
    {{- include "turnstile.labels" . | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep # Conversations outlive an uninstall.
spec:
  accessModes: [ReadWriteOnce]
  {{- with .Values.store.sqlite.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests:
      storage: {{ .Values.store.sqlite.size }}
{{- end }}
{{- if and .Values.modelCache.persistent (not .Values.modelCache.existingClaim) }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ include "turnstile.name" . }}-cache
  namespace: {{ quote .Release.Namespace }}
  labels:
    {{- include "turnstile.labels" . | nindent 4 }}
spec:
  accessModes: [{{ .Values.modelCache.accessMode }}]
  {{- with .Values.modelCache.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests:
      storage: {{ .Values.modelCache.size }}
{{- end }}
