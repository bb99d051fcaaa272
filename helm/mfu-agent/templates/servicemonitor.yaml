{{- /* Scrapes each shard once, with the credentials that its HTTP port asks for. */}}
{{- if include "mfu-agent.makes" (list . "ServiceMonitor") }}
{{- $name := include "mfu-agent.fullname" . }}
{{- $http := .Values.security.http }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ $name | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "mfu-agent.labels" (list . .Values.serviceMonitor.labels) | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "mfu-agent.selectorLabels" . | nindent 6 }}
      app.kubernetes.io/component: metrics
  endpoints:
    - port: http
      path: /metrics
      interval: {{ .Values.serviceMonitor.interval }}
      {{- /* A shard's series then go on through an upgrade, which changes the pod's address. */}}
      relabelings:
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_name], targetLabel: instance}
      scheme: {{ ternary "http" "https" (empty $http.tls.secretName) }}
      {{- if $http.tls.secretName }}
      tlsConfig:
        serverName: {{ $http.tls.serverName | default (printf "%s.%s.svc" $name .Release.Namespace) | quote }}
        {{- with $http.tls.caKey }}
        ca:
          secret: {name: {{ quote $http.tls.secretName }}, key: {{ quote . }}}
        {{- end }}
      {{- end }}
      {{- with $http.token.secretName }}
      authorization:
        type: Bearer
        credentials: {name: {{ quote . }}, key: {{ quote $http.token.key }}}
      {{- end }}
{{- end }}
