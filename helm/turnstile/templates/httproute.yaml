{{- if .Values.httpRoute.enabled }}
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  {{- include "turnstile.metadata" . | nindent 2 }}
  {{- with .Values.httpRoute.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  parentRefs:
    {{- toYaml .Values.httpRoute.parentRefs | nindent 4 }}
  {{- with .Values.httpRoute.hostnames }}
  hostnames:
    {{- toYaml . | nindent 4 }}
  {{- end }}
  rules:
    - matches:
        - path: {type: PathPrefix, value: /v1} # vLLM asks for no key on /metrics, /invocations and others.
      backendRefs:
        - name: {{ include "turnstile.name" . }}
          port: {{ int .Values.service.port }}
      timeouts:
        request: {{ .Values.httpRoute.timeout }}
        backendRequest: {{ .Values.httpRoute.timeout }}
      {{- with .Values.httpRoute.sessionPersistence }}
      sessionPersistence:
        {{- toYaml . | nindent 8 }}
      {{- end }}
{{- end }}
