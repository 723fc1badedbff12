{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "turnstile.metadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "turnstile.selector" . | nindent 6 }}
  policyTypes: [Ingress{{ if .Values.networkPolicy.egress }}, Egress{{ end }}]
  ingress:
    - ports:
        - port: {{ int .Values.port }}
      from:
        {{- with .Values.networkPolicy.from }}
        {{- toYaml . | nindent 8 }}
        - podSelector:
            matchLabels:
              {{- include "turnstile.check.selector" $ | nindent 14 }}
        {{- else }}
        {{- /* An empty list would admit everyone. */}}
        - podSelector: {}
        {{- end }}
  {{- with .Values.networkPolicy.egress }}
  egress:
    - ports:
        - {port: 53, protocol: UDP}
        - {port: 53, protocol: TCP}
    {{- if include "turnstile.bundled" $ }}
    - ports:
        - port: {{ int $.Values.store.postgresql.bundled.port }}
      to:
        - podSelector:
            matchLabels:
              {{- include "turnstile.postgresql.selector" $ | nindent 14 }}
    {{- end }}
    {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}
