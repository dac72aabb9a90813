{{- range $name, $given := .Values.pools }}
{{- $pool := mergeOverwrite (deepCopy $.Values.poolDefaults) $given }}
{{- if not (or $pool.gpus $pool.cpuSlots) }}
{{- fail (printf "pools.%s has no slots: set gpus or cpuSlots" $name) }}
{{- end }}
{{- $resources := $pool.resources }}
{{- /* PyTorch needs a user name, and the image has none for another runAsUser. */}}
{{- $env := dict "USER" "ballast" }}
{{- if $pool.gpus }}
{{- $resources = merge (dict "limits" (dict "nvidia.com/gpu" $pool.gpus)) $resources }}
{{- /* A variable and not the flag, which the agent of an older image would refuse. */}}
{{- $_ := set $env "BALLAST_MIN_GPUS" $pool.gpus }}
{{- else }}
{{- /* A pod that asks for no GPU may otherwise be shown all of its node's. */}}
{{- $_ := set $env "NVIDIA_VISIBLE_DEVICES" "void" }}
{{- end }}
{{- $envFrom := $pool.envFrom }}
{{- with $.Values.store.s3Secret }}
{{- $envFrom = prepend $envFrom (dict "secretRef" (dict "name" .)) }}
{{- end }}
{{- $labels := set (include "ballast.agentLabels" $ | fromYaml) "ballast/pool" $name }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $.Release.Name }}-{{ $name }}
  labels: {{- toYaml $labels | nindent 4 }}
spec:
  {{- if hasKey $pool "replicas" }}
  replicas: {{ $pool.replicas }}
  {{- end }}
  # An old pod goes first, because a new one may need its GPUs.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels: {{- toYaml $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- merge (dict) $labels $pool.podLabels | toYaml | nindent 8 }}
      {{- with $pool.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      {{- include "ballast.pod" (list $ $pool) | nindent 6 }}
      # Longer than the agent's own, so that it can still report how its workers ended.
      terminationGracePeriodSeconds: {{ add $pool.graceSeconds 15 }}
      containers:
        - name: agent
          {{- include "ballast.image" (list $ $pool) | nindent 10 }}
          args:
            - ballast-agent
            - --server={{ include "ballast.host" $ }}:7460
            - --token-file=/etc/ballast/agent-token
            - --ca-file=/etc/ballast/ca.crt
            - --state=/var/lib/ballast
            - --name=$(POD_NAME)
            - --address=$(POD_IP)
            - --cpu-slots={{ $pool.cpuSlots }}
            - --grace={{ $pool.graceSeconds }}
            {{- range $key, $value := merge (dict "pool" $name) $pool.labels }}
            - {{ printf "--label=%s=%s" $key $value | quote }}
            {{- end }}
          env:
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            {{- range $key, $value := mergeOverwrite $env $pool.env }}
            - {name: {{ quote $key }}, value: {{ quote $value }}}
            {{- end }}
          {{- with $envFrom }}
          envFrom: {{- toYaml . | nindent 12 }}
          {{- end }}
          resources: {{- toYaml $resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: state, mountPath: /var/lib/ballast}
            - {name: credentials, mountPath: /etc/ballast, readOnly: true}
            - {name: shm, mountPath: /dev/shm}
            {{- if $.Values.store.claim }}
            - {name: checkpoints, mountPath: {{ include "ballast.store" $ }}}
            {{- end }}
            {{- with $pool.volumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - name: state
          emptyDir: {}
        # Jobs can read these, so the admin's token and the private keys stay out.
        - name: credentials
          projected:
            sources:
              - secret:
                  name: {{ include "ballast.tokensSecret" $ }}
                  items: [{key: agent, path: agent-token}]
              - secret:
                  name: {{ include "ballast.tlsSecret" $ }}
                  items: [{key: ca.crt, path: ca.crt}]
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: {{ $pool.sharedMemory }}}
        {{- with $.Values.store.claim }}
        - name: checkpoints
          persistentVolumeClaim: {claimName: {{ quote . }}}
        {{- end }}
        {{- with $pool.volumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
{{- end }}
