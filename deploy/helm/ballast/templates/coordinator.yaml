{{- $own := .Values.coordinator }}
{{- if gt (len .Release.Name) 40 }}
{{- fail "the release's name may have 40 characters, or the coordinator's pod cannot be made" }}
{{- end }}
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "ballast.coordinatorLabels" . | nindent 4 }}
  {{- with $own.service.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ $own.service.type }}
  selector: {{- include "ballast.coordinatorLabels" . | nindent 4 }}
  ports:
    - {name: api, port: 7460, targetPort: api}
    - {name: dashboard, port: 7461, targetPort: dashboard}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ .Release.Name }}-coordinator
  labels: {{- include "ballast.coordinatorLabels" . | nindent 4 }}
spec:
  replicas: 1
  serviceName: {{ .Release.Name }}
  # Otherwise a pod that never became ready would hold up the upgrade that mends it.
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- include "ballast.coordinatorLabels" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "ballast.coordinatorLabels" . | nindent 8 }}
        {{- with $own.podLabels }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      annotations:
        # The certificate is read at start, so a new one needs a new pod.
        ballast/extra-hosts: {{ join "," .Values.tls.extraHosts | quote }}
        {{- with $own.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      {{- include "ballast.pod" (list . $own) | nindent 6 }}
      containers:
        - name: coordinator
          {{- include "ballast.image" (list . $own) | nindent 10 }}
          args:
            - ballast-server
            - --state=/var/lib/ballast
            - {{ print "--store=" (include "ballast.store" .) | quote }}
            - --listen=0.0.0.0:7460
            - --http-listen=0.0.0.0:7461
            - --token-file=/etc/ballast/admin-token
            - --agent-token-file=/etc/ballast/agent-token
            - --tls-cert=/etc/ballast/tls.crt
            - --tls-key=/etc/ballast/tls.key
            {{- range $own.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - {name: NVIDIA_VISIBLE_DEVICES, value: void}
          ports:
            - {name: api, containerPort: 7460}
            - {name: dashboard, containerPort: 7461}
          # Kubernetes' gRPC probes do not speak TLS. The first start of a new version migrates the
          # database, and gets ten minutes.
          startupProbe:
            httpGet: {scheme: HTTPS, port: dashboard, path: /healthz}
            periodSeconds: 2
            failureThreshold: 300
          readinessProbe:
            httpGet: {scheme: HTTPS, port: dashboard, path: /healthz}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {scheme: HTTPS, port: dashboard, path: /healthz}
            timeoutSeconds: 5
            failureThreshold: 6
          resources: {{- toYaml $own.resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            readOnlyRootFilesystem: true
          volumeMounts:
            - {name: state, mountPath: /var/lib/ballast}
            - {name: credentials, mountPath: /etc/ballast, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: credentials
          projected:
            sources:
              - secret:
                  name: {{ include "ballast.tokensSecret" . }}
                  items: [{key: admin, path: admin-token}, {key: agent, path: agent-token}]
              - secret:
                  name: {{ include "ballast.tlsSecret" . }}
                  items: [{key: tls.crt, path: tls.crt}, {key: tls.key, path: tls.key}]
        - name: tmp
          emptyDir: {}
  volumeClaimTemplates:
    - apiVersion: v1
      kind: PersistentVolumeClaim
      metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        {{- with $own.storage.className }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests:
            storage: {{ $own.storage.size }}
