{{/* Grafana's dashboard and alerting files. */}}

{{/* Fills in what each panel of files/dashboard.yaml leaves out: its id, place and data source. */}}
{{- define "mfu-agent.dashboard" -}}
{{- $dashboard := (.Files.Get "files/dashboard.yaml" | fromYaml).dashboard }}
{{- $datasource := dict "type" "prometheus" "uid" "${datasource}" }}
{{- $x := 0 }}
{{- $y := 0 }}
{{- range $number, $panel := $dashboard.panels }}
{{- $width := first $panel.size | int }}
{{- $height := last $panel.size | int }}
{{- $_ := set (unset $panel "size") "id" (add1 $number) }}
{{- $_ = set $panel "gridPos" (dict "x" $x "y" $y "w" $width "h" $height) }}
{{- $x = mod (add $x $width) 24 }}
{{- if not $x }}{{ $y = add $y $height }}{{ end }}
{{- range $index, $target := $panel.targets }}
{{- $_ = set $panel "datasource" $datasource }}
{{- $_ = set $target "datasource" $datasource }}
{{- $_ = set $target "refId" (substr $index (add1 $index | int) "ABCDEFGHIJ") }}
{{- $_ = set $target "range" (not $target.instant) }}
{{- end }}
{{- end }}
{{- toJson $dashboard }}
{{- end }}

{{/* No "$" appears here, since some Grafana releases would read it as a variable's. */}}
{{- define "mfu-agent.grafanaAlerts" -}}
{{- $file := .Files.Get "files/alerts.yaml" | fromYaml }}
{{- $uid := .Values.grafanaAlerts.datasourceUid -}}
apiVersion: 1
groups:
  - orgId: 1
    name: mfu-agent
    folder: {{ .Values.grafanaAlerts.folder | quote }}
    interval: 30s
    rules:
      {{- range $file.alerts }}
      {{- $rule := get $.Values.alerts.rules .name }}
      {{- if .grafana }}
      - uid: {{ kebabcase .name }}
        title: {{ .name }}
        condition: B
        data:
          - refId: A
            datasourceUid: {{ quote $uid }}
            relativeTimeRange: {from: 600, to: 0}
            model:
              refId: A
              datasource: {type: prometheus, uid: {{ quote $uid }}}
              instant: true
              range: false
              expr: |-
                {{- include "mfu-agent.query" (list $ .) | nindent 16 }}
          {{- /* Any series that the query returns is an open finding, whatever its value. */}}
          - refId: B
            datasourceUid: __expr__
            relativeTimeRange: {from: 0, to: 0}
            model:
              refId: B
              datasource: {type: __expr__, uid: __expr__}
              type: threshold
              expression: A
              conditions: [{evaluator: {type: gt, params: [-1]}}]
        noDataState: OK
        execErrState: Error
        for: {{ $rule.for }}
        isPaused: {{ not $rule.enabled }}
        labels: {{ include "mfu-agent.alertLabels" (list $ .) }}
        annotations:
          summary: {{ .summary | replace "WHERE" $file.where | replace ".Value" ".Values.A.Value" | quote }}
          description: {{ .description | replace "REASON" "" | quote }}
          {{- if $.Values.alerts.runbookUrl }}
          runbook_url: {{ print $.Values.alerts.runbookUrl "#" (lower .name) | quote }}
          {{- end }}
      {{- end }}
      {{- end }}
{{- end }}
