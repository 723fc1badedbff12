{{- if .Values.monitoring.serviceMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "turnstile.metadata" . | nindent 2 }}
    {{- with .Values.monitoring.serviceMonitor.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  selector:
    matchLabels:
      {{- include "turnstile.selector" . | nindent 6 }}
  endpoints:
    - port: http
      path: /metrics
      interval: {{ .Values.monitoring.serviceMonitor.interval }}
      {{- if include "turnstile.tls" . }}
      scheme: https
      tlsConfig:
        {{- with (.Values.tls).caConfigMap }}
        serverName: {{ include "turnstile.tlsHostname" $ | quote }}
        ca:
          configMap: {name: {{ quote . }}, key: ca.crt}
        {{- else }}
        insecureSkipVerify: true # Prometheus connects to a pod's IP address, which no certificate names.
        {{- end }}
        {{- with (.Values.tls).clientSecret }}
        cert:
          secret: {name: {{ quote . }}, key: tls.crt}
        keySecret: {name: {{ quote . }}, key: tls.key}
        {{- end }}
      {{- end }}
{{- end }}
