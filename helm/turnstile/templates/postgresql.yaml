{{- if include "turnstile.bundled" . }}
{{- $name := include "turnstile.postgresql.name" . }}
{{- $own := .Values.store.postgresql.bundled }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "turnstile.postgresql.metadata" . | nindent 2 }}
spec:
  replicas: 1
  serviceName: {{ $name }}
  selector:
    matchLabels:
      {{- include "turnstile.postgresql.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "turnstile.postgresql.selector" . | nindent 8 }}
    spec:
      terminationGracePeriodSeconds: 60
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        {{- toYaml $own.podSecurityContext | nindent 8 }}
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- range $field := list "priorityClassName" "nodeSelector" "tolerations" "affinity" }}
      {{- with get $own $field }}
      {{- dict $field . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      containers:
        - name: postgresql
          image: {{ quote $own.image }}
          command:
            - sh
            - -c
            - |
              {{- .Files.Get "files/postgresql.sh" | trim | nindent 14 }}
            - postgresql
          args:
            - "--listen_addresses={{ .Values.host }}"
            {{- range $setting, $value := $own.settings }}
            - {{ kindIs "string" $value | ternary $value (toJson $value) | printf "--%s=%s" $setting | quote }}
            {{- end }}
          env:
            - {name: PGDATA, value: /var/lib/postgresql/store}
            - {name: PGHOST, value: /tmp}
            - {name: PGPORT, value: "{{ int $own.port }}"}
            - {name: PGUSER, value: postgres}
            - name: TURNSTILE_PASSWORD
              {{- include "turnstile.postgresql.password" . | nindent 14 }}
          ports:
            - name: postgresql
              containerPort: {{ int $own.port }}
          # There is no liveness probe, because a restart would only begin a long recovery again.
          readinessProbe:
            exec:
              command: [pg_isready, --quiet]
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            {{- toYaml $own.resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: data, mountPath: /var/lib/postgresql}
            - {name: tmp, mountPath: /tmp}
      volumes:
        # This is a separate claim, because an upgrade cannot change the size in volumeClaimTemplates.
        - name: data
          persistentVolumeClaim:
            claimName: {{ $name }}
        - name: tmp
          emptyDir: {}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "turnstile.postgresql.metadata" . | nindent 2 }}
  annotations:
    helm.sh/resource-policy: keep # Conversations outlive an uninstall.
spec:
  accessModes: [ReadWriteOnce]
  {{- with $own.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests:
      storage: {{ $own.size }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "turnstile.postgresql.metadata" . | nindent 2 }}
spec:
  selector:
    {{- include "turnstile.postgresql.selector" . | nindent 4 }}
  ports:
    - name: postgresql
      port: {{ int $own.port }}
      targetPort: postgresql
{{- if .Values.networkPolicy.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "turnstile.postgresql.metadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "turnstile.postgresql.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - port: {{ int $own.port }}
      from:
        - podSelector:
            matchLabels:
              {{- include "turnstile.selector" . | nindent 14 }}
{{- end }}
{{- end }}
