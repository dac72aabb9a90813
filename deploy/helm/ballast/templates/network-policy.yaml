{{- if .Values.networkPolicy.enabled }}
# Egress is named and has no rule, because the coordinator makes no calls.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .Release.Name }}-coordinator
  labels: {{- include "ballast.coordinatorLabels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "ballast.coordinatorLabels" . | nindent 6 }}
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {{- include "ballast.agentLabels" . | nindent 14 }}
      ports: [{port: 7460}]
    {{- with .Values.networkPolicy.clients }}
    - from: {{- toYaml . | nindent 8 }}
      ports: [{port: 7460}, {port: 7461}]
    {{- end }}
---
# Workers reach each other on any port, and neither NCCL nor Gloo asks who is calling.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .Release.Name }}-agents
  labels: {{- include "ballast.agentLabels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "ballast.agentLabels" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {{- include "ballast.agentLabels" . | nindent 14 }}
{{- end }}
