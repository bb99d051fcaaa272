{{- /* The ConfigMaps that Grafana's sidecars load. */}}
{{- $name := include "mfu-agent.fullname" . }}
{{- if .Values.dashboard.enabled }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: "{{ $name }}-dashboard"
  namespace: {{ .Values.dashboard.namespace | default .Release.Namespace | quote }}
  labels: {{- include "mfu-agent.labels" (list . .Values.dashboard.labels) | nindent 4 }}
  {{- with .Values.dashboard.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
data:
  mfu-agent.json: {{ include "mfu-agent.dashboard" . | quote }}
{{- end }}
{{- if .Values.grafanaAlerts.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: "{{ $name }}-grafana-alerts"
  namespace: {{ .Values.grafanaAlerts.namespace | default .Release.Namespace | quote }}
  labels: {{- include "mfu-agent.labels" (list . .Values.grafanaAlerts.labels) | nindent 4 }}
data:
  mfu-agent.yaml: |
    {{- include "mfu-agent.grafanaAlerts" . | nindent 4 }}
{{- end }}
