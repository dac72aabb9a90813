{{- if not .Values.tokens.existingSecret }}
{{- $name := include "ballast.tokensSecret" . }}
{{- $old := lookup "v1" "Secret" .Release.Namespace $name }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels: {{- include "ballast.labels" . | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep
data:
  {{- range $role := list "admin" "agent" }}
  {{ $role }}: {{ dig "data" $role (randAlphaNum 48 | b64enc) $old | quote }}
  {{- end }}
{{- end }}
