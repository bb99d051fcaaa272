{{- /* The recording and alert rules, for prometheus-operator. */}}
{{- if include "mfu-agent.makes" (list . "PrometheusRule") }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "mfu-agent.fullname" . | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "mfu-agent.labels" (list . .Values.prometheusRule.labels) | nindent 4 }}
spec:
  {{- include "mfu-agent.rules" . | nindent 2 }}
{{- end }}
