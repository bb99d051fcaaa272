{{- /* Who may reach each port. */}}
{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "mfu-agent.fullname" . | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "mfu-agent.labels" (list . dict) | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "mfu-agent.selectorLabels" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: {{ .Values.ports.grpc }}, protocol: TCP}]
      from: {{- toYaml .Values.networkPolicy.grpcFrom | nindent 8 }}
    - ports: [{port: {{ .Values.ports.http }}, protocol: TCP}]
      from: {{- toYaml .Values.networkPolicy.httpFrom | nindent 8 }}
{{- end }}
