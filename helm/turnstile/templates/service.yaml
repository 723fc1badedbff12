apiVersion: v1
kind: Service
metadata:
  {{- include "turnstile.metadata" . | nindent 2 }}
  {{- $tls := include "turnstile.tls" . | empty | ternary dict (dict "traefik.ingress.kubernetes.io/service.serversscheme" "https") }}
  {{- with merge (dict) (.Values.service.annotations | default dict) $tls }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  sessionAffinity: {{ .Values.service.sessionAffinity }}
  selector:
    {{- include "turnstile.selector" . | nindent 4 }}
  ports:
    - name: http
      port: {{ int .Values.service.port }}
      targetPort: http
      {{- if $tls }}
      appProtocol: https
      {{- end }}
{{- if .Values.service.headless }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ include "turnstile.headless.name" . }}
  namespace: {{ quote .Release.Namespace }}
  labels:
    {{- /* This Service has its own name label. Otherwise the ServiceMonitor would select it too, and scrape each pod twice. */}}
    {{- merge (dict "app.kubernetes.io/name" (print .Chart.Name "-headless")) (include "turnstile.labels" . | fromYaml) | toYaml | nindent 4 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    {{- include "turnstile.selector" . | nindent 4 }}
  ports:
    - name: http
      port: {{ int .Values.port }}
      {{- if $tls }}
      appProtocol: https
      {{- end }}
{{- end }}
