{{- /* The authority is made once. The certificate is made again when its hosts change. */}}
{{- if not .Values.tls.existingSecret }}
{{- $name := include "ballast.tlsSecret" . }}
{{- $old := lookup "v1" "Secret" .Release.Namespace $name }}
{{- $data := $old.data }}
{{- $hosts := concat (list (include "ballast.host" .) "localhost" "127.0.0.1") .Values.tls.extraHosts }}
{{- if ne (join "," $hosts) (dig "metadata" "annotations" "ballast/hosts" "" $old) }}
  {{- $ca := "" }}
  {{- if $data }}
    {{- $ca = buildCustomCert (get $data "ca.crt") (get $data "ca.key") }}
  {{- else }}
    {{- $ca = genCA (print .Release.Name " authority") 3650 }}
  {{- end }}
  {{- $addresses := list }}
  {{- $names := list }}
  {{- range $hosts }}
    {{- if regexMatch "^[0-9.]+$|:" . }}
      {{- $addresses = append $addresses . }}
    {{- else }}
      {{- $names = append $names . }}
    {{- end }}
  {{- end }}
  {{- $leaf := genSignedCert .Release.Name $addresses $names 3650 $ca }}
  {{- $data = dict "ca.crt" (b64enc $ca.Cert) "ca.key" (b64enc $ca.Key) "tls.crt" (b64enc $leaf.Cert) "tls.key" (b64enc $leaf.Key) }}
{{- end }}
apiVersion: v1
kind: Secret
type: kubernetes.io/tls
metadata:
  name: {{ $name }}
  labels: {{- include "ballast.labels" . | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep
    ballast/hosts: {{ join "," $hosts | quote }}
data: {{- toYaml $data | nindent 2 }}
{{- end }}
