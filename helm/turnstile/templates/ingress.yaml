{{- if .Values.ingress.enabled }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "turnstile.metadata" . | nindent 2 }}
  {{- $tls := include "turnstile.tls" . | empty | ternary dict (dict "nginx.ingress.kubernetes.io/backend-protocol" "HTTPS") }}
  {{- with merge (dict) (.Values.ingress.annotations | default dict) $tls }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  {{- with .Values.ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- with .Values.ingress.tlsSecret }}
  tls:
    - secretName: {{ quote . }}
      {{- with $.Values.ingress.hosts }}
      hosts: {{ toJson . }}
      {{- end }}
  {{- end }}
  rules:
    {{- range .Values.ingress.hosts | default (list "") }}
    - http:
        paths:
          - path: /v1 # vLLM asks for no key on /metrics, /invocations and others.
            pathType: Prefix
            backend:
              service:
                name: {{ include "turnstile.name" $ }}
                port:
                  name: http
      {{- with . }}
      host: {{ quote . }}
      {{- end }}
    {{- end }}
{{- end }}
