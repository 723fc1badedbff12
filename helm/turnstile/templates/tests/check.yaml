{{- $name := include "turnstile.name" . -}}
apiVersion: v1
kind: Pod
metadata:
  name: {{ $name }}-check
  namespace: {{ quote .Release.Namespace }}
  labels:
    {{- merge (include "turnstile.check.selector" . | fromYaml) (include "turnstile.labels" . | fromYaml) .Values.podLabels | toYaml | nindent 4 }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation # The pod's log holds the results, so keep it until the next test.
spec:
  restartPolicy: Never
  automountServiceAccountToken: false
  enableServiceLinks: false
  securityContext:
    {{- toYaml .Values.podSecurityContext | nindent 4 }}
  {{- /* Run on the server's nodes, which have the image already. Pod affinity and spread rules are not copied, because they might keep this pod off those nodes. */}}
  {{- range $field := list "imagePullSecrets" "serviceAccountName" "nodeSelector" "tolerations" }}
  {{- with get $.Values $field }}
  {{- dict $field . | toYaml | nindent 2 }}
  {{- end }}
  {{- end }}
  {{- with (.Values.affinity).nodeAffinity }}
  affinity:
    nodeAffinity:
      {{- toYaml . | nindent 6 }}
  {{- end }}
  containers:
    - name: check
      image: {{ include "turnstile.image" . }}
      imagePullPolicy: {{ .Values.image.pullPolicy }}
      command: [turnstile, check]
      args:
        - "{{ include "turnstile.scheme" . }}://{{ $name }}:{{ int .Values.service.port }}"
        - --timeout
        - "{{ int (.Values.checkSeconds | default 120) }}"
        {{- if include "turnstile.tls" . }}
        - --insecure # As for the probes: the certificate need not name the Service.
        {{- end }}
        {{- if (.Values.tls).clientSecret }}
        - --cert
        - /etc/turnstile-client/tls.crt
        - --key
        - /etc/turnstile-client/tls.key
        {{- end }}
        {{- with include "turnstile.ownerHeader" . | regexFind "^[A-Za-z0-9_-]+$" }}
        - --header
        - "{{ . }}: turnstile-check"
        {{- end }}
      env:
        - {name: HOME, value: /tmp}
        - {name: NVIDIA_VISIBLE_DEVICES, value: void} # Otherwise the image would ask NVIDIA's runtime for all of the node's GPUs.
        {{- with .Values.apiKeys.existingSecret }}
        - name: VLLM_API_KEY
          valueFrom:
            secretKeyRef:
              name: {{ quote . }}
              key: {{ first $.Values.apiKeys.keys | quote }}
        {{- else }}
        {{- with .Values.envFrom }}
        - {name: no_proxy, value: "*"} # envFrom may name the server's proxy for downloads, which the test must not use.
      envFrom: # It may hold the server's VLLM_API_KEY.
        {{- toYaml . | nindent 8 }}
        {{- end }}
        {{- end }}
      resources:
        requests: {cpu: 100m, memory: 256Mi}
        limits: {cpu: "1", memory: 1Gi}
      securityContext:
        {{- toYaml .Values.securityContext | nindent 8 }}
      volumeMounts:
        - {name: tmp, mountPath: /tmp}
        {{- if (.Values.tls).clientSecret }}
        - {name: client-certificate, mountPath: /etc/turnstile-client, readOnly: true}
        {{- end }}
  volumes:
    - name: tmp
      emptyDir: {}
    {{- with (.Values.tls).clientSecret }}
    - name: client-certificate
      secret:
        secretName: {{ quote . }}
    {{- end }}
