{{- define "ballast.labels" -}}
app.kubernetes.io/name: ballast
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "ballast.coordinatorLabels" -}}
{{ include "ballast.labels" . }}
app.kubernetes.io/component: coordinator
{{- end }}

{{- define "ballast.agentLabels" -}}
{{ include "ballast.labels" . }}
app.kubernetes.io/component: agent
{{- end }}

{{- define "ballast.host" -}}
{{ .Release.Name }}.{{ .Release.Namespace }}.svc
{{- end }}

{{- define "ballast.tokensSecret" -}}
{{ .Values.tokens.existingSecret | default (print .Release.Name "-tokens") }}
{{- end }}

{{- define "ballast.tlsSecret" -}}
{{ .Values.tls.existingSecret | default (print .Release.Name "-tls") }}
{{- end }}

{{- define "ballast.store" -}}
{{- if eq (empty .Values.store.s3) (empty .Values.store.claim) }}
{{- fail "set either store.s3 or store.claim, so that every agent sees the checkpoints" }}
{{- end }}
{{- .Values.store.s3 | default "/checkpoints" }}
{{- end }}

{{/* What every pod's spec has. Takes the root, and the coordinator's or a pool's values. */}}
{{- define "ballast.pod" -}}
{{- $root := first . }}
{{- $own := last . }}
{{- $security := dict "runAsNonRoot" true "runAsUser" 10001 "runAsGroup" 10001 }}
{{- $_ := set $security "seccompProfile" (dict "type" "RuntimeDefault") -}}
automountServiceAccountToken: false
enableServiceLinks: false
securityContext: {{- mergeOverwrite $security ($own.podSecurityContext | default dict) | toYaml | nindent 2 }}
{{- with $root.Values.imagePullSecrets }}
imagePullSecrets: {{- toYaml . | nindent 2 }}
{{- end }}
{{- range $field := list "serviceAccountName" "runtimeClassName" "priorityClassName" "nodeSelector" "tolerations" "affinity" }}
{{- with get $own $field }}
{{ $field }}: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}
{{- end }}

{{/* A container's image. Takes the same. */}}
{{- define "ballast.image" -}}
{{- $root := first . }}
{{- $image := merge (dict) (last .).image $root.Values.image }}
{{- $repository := required "set image.repository to an image built from deploy/Dockerfile" $image.repository -}}
image: {{ print $repository ":" ($image.tag | default $root.Chart.AppVersion) | quote }}
imagePullPolicy: {{ $image.pullPolicy }}
{{- end }}
