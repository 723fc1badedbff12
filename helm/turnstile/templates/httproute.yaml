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
      {{- if and (eq (toString .Values.ownerHeaderSetBy) "cluster") (include "turnstile.ownerHeader" .) }}
      filters:
        - type: RequestHeaderModifier
          requestHeaderModifier:
            remove: [{{ include "turnstile.ownerHeader" . | quote }}]
      {{- end }}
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
{{- with (.Values.tls).caConfigMap }}
---
apiVersion: gateway.networking.k8s.io/v1
kind: BackendTLSPolicy
metadata:
  {{- include "turnstile.metadata" $ | nindent 2 }}
spec:
  targetRefs:
    - {group: "", kind: Service, name: {{ include "turnstile.name" $ }}}
  validation:
    hostname: {{ include "turnstile.tlsHostname" $ | quote }}
    caCertificateRefs:
      - {group: "", kind: ConfigMap, name: {{ quote . }}}
{{- end }}
{{- end }}
