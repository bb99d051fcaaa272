# Made by deploy/generate.py from helm/mfu-agent. Change the chart or its values.
apiVersion: 1
groups:
  - orgId: 1
    name: mfu-agent
    folder: "mfu-agent"
    interval: 30s
    rules:
      - uid: mfu-gpu-throttled
        title: MfuGpuThrottled
        condition: B
        data:
          - refId: A
            datasourceUid: "prometheus"
            relativeTimeRange: {from: 600, to: 0}
            model:
              refId: A
              datasource: {type: prometheus, uid: "prometheus"}
              instant: true
              range: false
              expr: |-
                max by (job, namespace, run, severity, hostname, rank, UUID, owner, job_namespace, simulated) (
                  mfu_finding{job="mfu-agent", kind="throttled", severity!="info"}
                  * on (instance, run) group_left (owner, job_namespace, simulated)
                    topk by (instance, run) (1, mfu_run_info{job="mfu-agent"})
                )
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
        for: 1m
        isPaused: false
        labels: {}
        annotations:
          summary: "Run {{ .Labels.run }} has a throttled GPU{{ with .Labels.hostname }} on {{ . }}{{ end }}{{ with .Labels.rank }}, rank {{ . }}{{ end }}{{ with .Labels.UUID }} ({{ . }}){{ end }}"
          description: "Its clock is held down. Check the node's cooling, power and clock settings."
      - uid: mfu-drop-sudden
        title: MfuDropSudden
        condition: B
        data:
          - refId: A
            datasourceUid: "prometheus"
            relativeTimeRange: {from: 600, to: 0}
            model:
              refId: A
              datasource: {type: prometheus, uid: "prometheus"}
              instant: true
              range: false
              expr: |-
                max by (job, namespace, run, severity, hostname, rank, UUID, owner, job_namespace, simulated) (
                  mfu_finding_cost_ratio{job="mfu-agent", kind="mfu_drop", reason="sudden"}
                  * on (instance, run) group_left (owner, job_namespace, simulated)
                    topk by (instance, run) (1, mfu_run_info{job="mfu-agent"})
                )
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
        for: 3m
        isPaused: false
        labels: {"severity":"warning"}
        annotations:
          summary: "Run {{ .Labels.run }}: MFU fell by {{ humanizePercentage .Values.A.Value }}"
          description: "Steps got slower. Look at the run's other findings, the network and recent changes."
      - uid: mfu-drop-slow
        title: MfuDropSlow
        condition: B
        data:
          - refId: A
            datasourceUid: "prometheus"
            relativeTimeRange: {from: 600, to: 0}
            model:
              refId: A
              datasource: {type: prometheus, uid: "prometheus"}
              instant: true
              range: false
              expr: |-
                max by (job, namespace, run, severity, hostname, rank, UUID, owner, job_namespace, simulated) (
                  mfu_finding_cost_ratio{job="mfu-agent", kind="mfu_drop", reason="slow", severity!="info"}
                  * on (instance, run) group_left (owner, job_namespace, simulated)
                    topk by (instance, run) (1, mfu_run_info{job="mfu-agent"})
                )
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
        for: 10m
        isPaused: false
        labels: {"severity":"warning"}
        annotations:
          summary: "Run {{ .Labels.run }}: MFU has decayed by {{ humanizePercentage .Values.A.Value }}"
          description: "Steps have been slower for half an hour. Look at new nodes, garbage collection, memory and heat."
