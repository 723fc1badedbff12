{{- include "turnstile.checks" . -}}
{{- $name := include "turnstile.name" . -}}
{{- $shared := include "turnstile.shared" . -}}
{{- $keys := .Values.apiKeys.existingSecret | empty | ternary list .Values.apiKeys.keys -}}
{{- $parallel := include "turnstile.flags" . | regexMatch "(^| )(--(tensor|pipeline|data)-parallel-size|-tp|-pp|-dp) " -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "turnstile.metadata" . | nindent 2 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ int .Values.replicaCount }}
  {{- else }}
  {{- with include "turnstile.keptReplicas" . }}
  replicas: {{ . }}
  {{- end }}
  {{- end }}
  progressDeadlineSeconds: {{ add .Values.startupSeconds (include "turnstile.graceSeconds" .) 600 }}
  strategy:
    {{- if $shared }}
    type: RollingUpdate
    rollingUpdate:
      {{- toYaml .Values.rollingUpdate | nindent 6 }}
    {{- else }}
    type: Recreate # The old pod must release SQLite's volume before the new one mounts it.
    {{- end }}
  selector:
    matchLabels:
      {{- include "turnstile.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- merge (include "turnstile.selector" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      annotations:
        checksum/settings: {{ toYaml .Values.settings | sha256sum | quote }}
        {{- with .Values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      terminationGracePeriodSeconds: {{ include "turnstile.graceSeconds" . }}
      automountServiceAccountToken: false
      enableServiceLinks: false # A Service called vllm would set VLLM_PORT, which vLLM reads.
      securityContext:
        {{- toYaml .Values.podSecurityContext | nindent 8 }}
      {{- range $field := list "imagePullSecrets" "serviceAccountName" "runtimeClassName" "priorityClassName" "nodeSelector" "tolerations" "affinity" "topologySpreadConstraints" }}
      {{- with get $.Values $field }}
      {{- dict $field . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      containers:
        - name: turnstile
          image: {{ include "turnstile.image" . }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [turnstile, serve]
          args:
            - {{ quote .Values.model }}
            - "--host={{ .Values.host }}"
            - "--port={{ int .Values.port }}"
            {{- with .Values.servedModelName }}
            - {{ printf "--served-model-name=%s" . | quote }}
            {{- end }}
            {{- if and (gt (int .Values.gpu.count) 1) (not $parallel) }}
            - "--tensor-parallel-size={{ int .Values.gpu.count }}"
            {{- end }}
            {{- if gt (len $keys) 1 }}
            - --api-key # VLLM_API_KEY holds only one key.
            {{- range $index, $_ := $keys }}
            - $(API_KEY_{{ $index }})
            {{- end }}
            {{- end }}
            {{- range .Values.extraArgs }}
            - {{ include "turnstile.word" . }}
            {{- end }}
          env:
            - name: TURNSTILE_CONFIG
              value: /etc/turnstile/settings.yaml
            - name: TURNSTILE_DRAIN_TIME
              value: "{{ int .Values.drainSeconds }}"
            {{- if ne (include "turnstile.commitSeconds" .) "30" }}{{/* 30 is the server's own default. */}}
            - name: TURNSTILE_COMMIT_TIME
              value: "{{ include "turnstile.commitSeconds" . }}"
            {{- end }}
            {{- include "turnstile.storeVariables" . | nindent 12 }}
            {{- range $index, $key := $keys }}
            - name: {{ eq (len $keys) 1 | ternary "VLLM_API_KEY" (printf "API_KEY_%d" $index) }}
              valueFrom:
                secretKeyRef:
                  name: {{ quote $.Values.apiKeys.existingSecret }}
                  key: {{ quote $key }}
            {{- end }}
            {{- with .Values.apiKeys.rotatedKeys }}
            - name: TURNSTILE_ROTATED_KEYS
              valueFrom:
                secretKeyRef:
                  name: {{ quote $.Values.apiKeys.existingSecret }}
                  key: {{ quote . }}
            {{- end }}
            {{- with .Values.huggingFaceToken.existingSecret }}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef:
                  name: {{ quote . }}
                  key: {{ quote $.Values.huggingFaceToken.key }}
            {{- end }}
            {{- $defaults := dict "HOME" "/home/vllm" }}
            {{- if and (include "turnstile.accelerated" .) (not (include "turnstile.setting" (dict "Values" .Values "name" "cpu_fallback"))) }}
            {{- /* An image from before this setting ignores the variable, but would refuse the key in the settings file. */}}
            {{- $_ := set $defaults "TURNSTILE_CPU_FALLBACK" "false" }}
            {{- end }}
            {{- range $variable, $value := merge (dict) .Values.env $defaults }}
            - name: {{ quote $variable }}
              value: {{ include "turnstile.word" $value }}
            {{- end }}
          {{- with .Values.envFrom }}
          envFrom:
            {{- toYaml . | nindent 12 }}
          {{- end }}
          ports:
            - name: http
              containerPort: {{ int .Values.port }}
          # Stock vLLM has no /live, so a pod in which the plugin did not load never gets traffic.
          # The startup probe does not use /ready, which would restart an engine that a trainer pauses right after its start.
          startupProbe:
            {{- include "turnstile.probe" (list . "/live") | nindent 12 }}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: {{ div (add .Values.startupSeconds 4) 5 }}
          readinessProbe:
            {{- include "turnstile.probe" (list . "/ready") | nindent 12 }}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 2
          livenessProbe:
            {{- include "turnstile.probe" (list . "/live") | nindent 12 }}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
            # A stuck engine finishes no reply, so there is no drain to wait for.
            terminationGracePeriodSeconds: {{ add (include "turnstile.preStopSeconds" .) 5 }}
          lifecycle:
            preStop:
              sleep:
                seconds: {{ include "turnstile.preStopSeconds" . }}
          {{- $resources := deepCopy .Values.resources }}
          {{- if .Values.gpu.count }}
          {{- $resources = merge $resources (dict "limits" (dict .Values.gpu.resource (int .Values.gpu.count))) }}
          {{- end }}
          resources:
            {{- toYaml $resources | nindent 12 }}
          securityContext:
            {{- toYaml .Values.securityContext | nindent 12 }}
          volumeMounts:
            - {name: settings, mountPath: /etc/turnstile, readOnly: true}
            - {name: home, mountPath: /home/vllm}
            - {name: cache, mountPath: /home/vllm/.cache}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
            {{- if not $shared }}
            - {name: store, mountPath: /var/lib/turnstile}
            {{- end }}
            {{- if (.Values.tls).clientSecret }}
            - {name: client-certificate, mountPath: /etc/turnstile-client, readOnly: true}
            {{- end }}
            {{- with .Values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - name: settings
          configMap:
            name: {{ $name }}
        - name: home
          emptyDir: {}
        - name: cache
          {{- if or .Values.modelCache.existingClaim .Values.modelCache.persistent }}
          persistentVolumeClaim:
            claimName: {{ .Values.modelCache.existingClaim | default (printf "%s-cache" $name) | quote }}
          {{- else }}
          emptyDir: {}
          {{- end }}
        - name: tmp
          emptyDir: {}
        - name: shm
          emptyDir:
            medium: Memory
            sizeLimit: {{ .Values.shmSize }}
        {{- if not $shared }}
        - name: store
          persistentVolumeClaim:
            claimName: {{ .Values.store.sqlite.existingClaim | default (printf "%s-store" $name) | quote }}
        {{- end }}
        {{- with (.Values.tls).clientSecret }}
        - name: client-certificate
          secret:
            secretName: {{ quote . }}
        {{- end }}
        {{- with .Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
