# Made by deploy/generate.py from helm/mfu-agent. Change the chart or its values.
groups:
- name: mfu-agent.records
  rules:
  - record: cluster:mfu:ratio_rate5m
    expr: |-
      sum by (job, namespace, basis) (rate(mfu_cluster_used_flops_total{job="mfu-agent"}[5m]))
      / (sum by (job, namespace, basis) (rate(mfu_cluster_available_flops_total{job="mfu-agent"}[5m])) > 0)
  - record: run:mfu:ratio_rate5m
    expr: |-
      sum by (job, namespace, run, basis) (rate(mfu_used_flops_total{job="mfu-agent"}[5m]))
      / (sum by (job, namespace, run, basis) (rate(mfu_available_flops_total{job="mfu-agent"}[5m])) > 0)
  - record: run:mfu_goodput:ratio_rate5m
    expr: |-
      sum by (job, namespace, run) (rate(mfu_step_seconds_sum{job="mfu-agent"}[5m]))
      / (sum by (job, namespace, run) (rate(mfu_wall_seconds_total{job="mfu-agent"}[5m])) > 0)
  - record: cluster:mfu:ratio_rate1h
    expr: |-
      sum by (job, namespace, basis) (rate(mfu_cluster_used_flops_total{job="mfu-agent"}[1h]))
      / (sum by (job, namespace, basis) (rate(mfu_cluster_available_flops_total{job="mfu-agent"}[1h])) > 0)
  - record: run:mfu:ratio_rate1h
    expr: |-
      sum by (job, namespace, run, basis) (rate(mfu_used_flops_total{job="mfu-agent"}[1h]))
      / (sum by (job, namespace, run, basis) (rate(mfu_available_flops_total{job="mfu-agent"}[1h])) > 0)
  - record: run:mfu_goodput:ratio_rate1h
    expr: |-
      sum by (job, namespace, run) (rate(mfu_step_seconds_sum{job="mfu-agent"}[1h]))
      / (sum by (job, namespace, run) (rate(mfu_wall_seconds_total{job="mfu-agent"}[1h])) > 0)
  - record: cluster:mfu_used_flops:rate5m
    expr: sum by (job, namespace, basis) (rate(mfu_cluster_used_flops_total{job="mfu-agent"}[5m]))
  - record: cluster:mfu_available_flops:rate5m
    expr: sum by (job, namespace, basis) (rate(mfu_cluster_available_flops_total{job="mfu-agent"}[5m]))
  - record: run:mfu_tokens:rate5m
    expr: sum by (job, namespace, run) (rate(mfu_tokens_total{job="mfu-agent"}[5m]))
- name: mfu-agent.alerts
  rules:
  - alert: MfuGpuLost
    expr: |-
      max by (job, namespace, run, severity, hostname, rank, UUID, owner, job_namespace, simulated) (
        mfu_finding{job="mfu-agent", kind="gpu_lost"}
        * on (instance, run) group_left (owner, job_namespace, simulated)
          topk by (instance, run) (1, mfu_run_info{job="mfu-agent"})
      )
    for: 0s
    keep_firing_for: 5m
    labels:
      severity: critical
    annotations:
      summary: Run {{ .Labels.run }} lost a GPU{{ with .Labels.hostname }} on {{ . }}{{ end }}{{ with .Labels.rank }}, rank {{ . }}{{ end }}{{ with .Labels.UUID }} ({{ . }}){{ end }}
      description: NVML says that the GPU is lost. Drain the node and read its Xid log.
  - alert: MfuGpuFault
    expr: |-
      max by (job, namespace, run, severity, hostname, rank, UUID, owner, job_namespace, simulated) (
        mfu_finding{job="mfu-agent", kind="gpu_fault", severity="critical"}
        * on (instance, run) group_left (owner, job_namespace, simulated)
          topk by (instance, run) (1, mfu_run_info{job="mfu-agent"})
      )
    for: 0s
    keep_firing_for: 5m
    labels: {}
    annotations:
      summary: Run {{ .Labels.run }} has a faulty GPU{{ with .Labels.hostname }} on {{ . }}{{ end }}{{ with .Labels.rank }}, rank {{ . }}{{ end }}{{ with .Labels.UUID }} ({{ . }}){{ end }}
      description: 'The driver reported a fault. {{ if eq .Labels.severity "critical" }}Save a checkpoint and drain the node.{{ else }}The node may be sound: read the finding''s advice.{{ end }}{{ range printf `group by (reason) (mfu_finding{kind="gpu_fault", severity="critical", run=%q, hostname=%q, reason!=""})` .Labels.run .Labels.hostname | query }} Reason: {{ .Labels.reason }}.{{ end }}'
  - alert: MfuGpuFaultWarning
    expr: |-
      max by (job, namespace, run, severity, hostname, rank, UUID, owner, job_namespace, simulated) (
        mfu_finding{job="mfu-agent", kind="gpu_fault", severity="warning"}
        * on (instance, run) group_left (owner, job_namespace, simulated)
          topk by (instance, run) (1, mfu_run_info{job="mfu-agent"})
      )
    for: 0s
    keep_firing_for: 5m
    labels: {}
    annotations:
      summary: Run {{ .Labels.run }} has a faulty GPU{{ with .Labels.hostname }} on {{ . }}{{ end }}{{ with .Labels.rank }}, rank {{ . }}{{ end }}{{ with .Labels.UUID }} ({{ . }}){{ end }}
      description: 'The driver reported a fault. {{ if eq .Labels.severity "critical" }}Save a checkpoint and drain the node.{{ else }}The node may be sound: read the finding''s advice.{{ end }}{{ range printf `group by (reason) (mfu_finding{kind="gpu_fault", severity="warning", run=%q, hostname=%q, reason!=""})` .Labels.run .Labels.hostname | query }} Reason: {{ .Labels.reason }}.{{ end }}'
  - alert: MfuLinkDegraded
    expr: |-
      max by (job, namespace, run, severity, hostname, rank, UUID, owner, job_namespace, simulated) (
        mfu_finding{job="mfu-agent", kind="link_degraded", severity!="info"}
        * on (instance, run) group_left (owner, job_namespace, simulated)
          topk by (instance, run) (1, mfu_run_info{job="mfu-agent"})
      )
    for: 1m
    labels:
      severity: warning
    annotations:
      summary: Run {{ .Labels.run }} has a degraded link{{ with .Labels.hostname }} on {{ . }}{{ end }}{{ with .Labels.rank }}, rank {{ . }}{{ end }}{{ with .Labels.UUID }} ({{ . }}){{ end }}
      description: 'A PCIe link has narrowed, NVLink has errors, or an InfiniBand port flaps.{{ range printf `group by (reason) (mfu_finding{kind="link_degraded", severity!="info", run=%q, hostname=%q, reason!=""})` .Labels.run .Labels.hostname | query }} Reason: {{ .Labels.reason }}.{{ end }}'
  - alert: MfuRankLost
    expr: |-
      max by (job, namespace, run, severity, hostname, rank, UUID, owner, job_namespace, simulated) (
        mfu_finding{job="mfu-agent", kind="rank_lost"}
        * on (instance, run) group_left (owner, job_namespace, simulated)
          topk by (instance, run) (1, mfu_run_info{job="mfu-agent"})
      )
    for: 30s
    keep_firing_for: 5m
    labels:
      severity: critical
    annotations:
      summary: Run {{ .Labels.run }} failed{{ with .Labels.hostname }} on {{ . }}{{ end }}{{ with .Labels.rank }}, rank {{ . }}{{ end }}{{ with .Labels.UUID }} ({{ . }}){{ end }}
      description: 'That rank left first, and the others followed. Read its log first.{{ range printf `group by (reason) (mfu_finding{kind="rank_lost", run=%q, hostname=%q, reason!=""})` .Labels.run .Labels.hostname | query }} Reason: {{ .Labels.reason }}.{{ end }}'
  - alert: MfuRunStalled
    expr: |-
      max by (job, namespace, run, severity, hostname, rank, UUID, owner, job_namespace, simulated) (
        mfu_finding{job="mfu-agent", kind="stalled"}
        * on (instance, run) group_left (owner, job_namespace, simulated)
          topk by (instance, run) (1, mfu_run_info{job="mfu-agent"})
      )
    for: 1m
    keep_firing_for: 5m
    labels:
      severity: critical
    annotations:
      summary: Run {{ .Labels.run }} has stalled{{ with .Labels.hostname }} on {{ . }}{{ end }}{{ with .Labels.rank }}, rank {{ . }}{{ end }}{{ with .Labels.UUID }} ({{ . }}){{ end }}
      description: 'The run holds its GPUs and takes no steps. The status page has the rank, the line and the stacks.{{ range printf `group by (reason) (mfu_finding{kind="stalled", run=%q, hostname=%q, reason!=""})` .Labels.run .Labels.hostname | query }} Reason: {{ .Labels.reason }}.{{ end }}'
  - alert: MfuUpdatesSkipped
    expr: |-
      max by (job, namespace, run, severity, hostname, rank, UUID, owner, job_namespace, simulated) (
        mfu_finding{job="mfu-agent", kind="skipped_updates", severity!="info"}
        * on (instance, run) group_left (owner, job_namespace, simulated)
          topk by (instance, run) (1, mfu_run_info{job="mfu-agent"})
      )
    for: 1m
    labels:
      severity: critical
    annotations:
      summary: Run {{ .Labels.run }} throws its updates away
      description: Its gradients are not finite, so it learns little or nothing. Go back to an earlier checkpoint.
  - alert: MfuMemoryGrowth
    expr: |-
      max by (job, namespace, run, severity, hostname, rank, UUID, owner, job_namespace, simulated) (
        mfu_finding{job="mfu-agent", kind="memory_growth"}
        * on (instance, run) group_left (owner, job_namespace, simulated)
          topk by (instance, run) (1, mfu_run_info{job="mfu-agent"})
      )
    for: 1m
    labels:
      severity: warning
    annotations:
      summary: Run {{ .Labels.run }} is running out of memory{{ with .Labels.hostname }} on {{ . }}{{ end }}{{ with .Labels.rank }}, rank {{ . }}{{ end }}{{ with .Labels.UUID }} ({{ . }}){{ end }}
      description: 'Its memory climbs steadily toward the limit. Save a checkpoint. The status page says how long is left.{{ range printf `group by (reason) (mfu_finding{kind="memory_growth", run=%q, hostname=%q, reason!=""})` .Labels.run .Labels.hostname | query }} Reason: {{ .Labels.reason }}.{{ end }}'
  - alert: MfuRanksUnreachable
    expr: |-
      max by (job, namespace, run, severity, hostname, rank, UUID, owner, job_namespace, simulated) (
        mfu_finding{job="mfu-agent", kind="agent_unreachable"}
        * on (instance, run) group_left (owner, job_namespace, simulated)
          topk by (instance, run) (1, mfu_run_info{job="mfu-agent"})
      )
    for: 5m
    labels:
      severity: warning
    annotations:
      summary: Run {{ .Labels.run }} does not report{{ with .Labels.hostname }} on {{ . }}{{ end }}{{ with .Labels.rank }}, rank {{ . }}{{ end }}{{ with .Labels.UUID }} ({{ . }}){{ end }}
      description: Training may be going on. Check that its nodes are up and can reach the aggregator.
  - alert: MfuGpuThrottled
    expr: |-
      max by (job, namespace, run, severity, hostname, rank, UUID, owner, job_namespace, simulated) (
        mfu_finding{job="mfu-agent", kind="throttled", severity!="info", severity="critical"}
        * on (instance, run) group_left (owner, job_namespace, simulated)
          topk by (instance, run) (1, mfu_run_info{job="mfu-agent"})
      )
    for: 1m
    keep_firing_for: 5m
    labels: {}
    annotations:
      summary: Run {{ .Labels.run }} has a throttled GPU{{ with .Labels.hostname }} on {{ . }}{{ end }}{{ with .Labels.rank }}, rank {{ . }}{{ end }}{{ with .Labels.UUID }} ({{ . }}){{ end }}
      description: 'Its clock is held down. Check the node''s cooling, power and clock settings.{{ range printf `group by (reason) (mfu_finding{kind="throttled", severity!="info", severity="critical", run=%q, hostname=%q, reason!=""})` .Labels.run .Labels.hostname | query }} Reason: {{ .Labels.reason }}.{{ end }}'
  - alert: MfuGpuThrottledWarning
    expr: |-
      max by (job, namespace, run, severity, hostname, rank, UUID, owner, job_namespace, simulated) (
        mfu_finding{job="mfu-agent", kind="throttled", severity!="info", severity="warning"}
        * on (instance, run) group_left (owner, job_namespace, simulated)
          topk by (instance, run) (1, mfu_run_info{job="mfu-agent"})
      )
    for: 1m
    keep_firing_for: 5m
    labels: {}
    annotations:
      summary: Run {{ .Labels.run }} has a throttled GPU{{ with .Labels.hostname }} on {{ . }}{{ end }}{{ with .Labels.rank }}, rank {{ . }}{{ end }}{{ with .Labels.UUID }} ({{ . }}){{ end }}
      description: 'Its clock is held down. Check the node''s cooling, power and clock settings.{{ range printf `group by (reason) (mfu_finding{kind="throttled", severity!="info", severity="warning", run=%q, hostname=%q, reason!=""})` .Labels.run .Labels.hostname | query }} Reason: {{ .Labels.reason }}.{{ end }}'
  - alert: MfuStraggler
    expr: |-
      max by (job, namespace, run, severity, hostname, rank, UUID, owner, job_namespace, simulated) (
        mfu_finding{job="mfu-agent", kind="straggler", severity!="info", severity="critical"}
        * on (instance, run) group_left (owner, job_namespace, simulated)
          topk by (instance, run) (1, mfu_run_info{job="mfu-agent"})
      )
    for: 1m
    keep_firing_for: 5m
    labels: {}
    annotations:
      summary: Run {{ .Labels.run }} has a straggler{{ with .Labels.hostname }} on {{ . }}{{ end }}{{ with .Labels.rank }}, rank {{ . }}{{ end }}{{ with .Labels.UUID }} ({{ . }}){{ end }}
      description: It takes longer than its peers for the same work, and its clock is not why. Look for another process on its GPU, and for a starved CPU.
  - alert: MfuStragglerWarning
    expr: |-
      max by (job, namespace, run, severity, hostname, rank, UUID, owner, job_namespace, simulated) (
        mfu_finding{job="mfu-agent", kind="straggler", severity!="info", severity="warning"}
        * on (instance, run) group_left (owner, job_namespace, simulated)
          topk by (instance, run) (1, mfu_run_info{job="mfu-agent"})
      )
    for: 1m
    keep_firing_for: 5m
    labels: {}
    annotations:
      summary: Run {{ .Labels.run }} has a straggler{{ with .Labels.hostname }} on {{ . }}{{ end }}{{ with .Labels.rank }}, rank {{ . }}{{ end }}{{ with .Labels.UUID }} ({{ . }}){{ end }}
      description: It takes longer than its peers for the same work, and its clock is not why. Look for another process on its GPU, and for a starved CPU.
  - alert: MfuPrecisionFallback
    expr: |-
      max by (job, namespace, run, severity, hostname, rank, UUID, owner, job_namespace, simulated) (
        mfu_finding{job="mfu-agent", kind="precision_fallback"}
        * on (instance, run) group_left (owner, job_namespace, simulated)
          topk by (instance, run) (1, mfu_run_info{job="mfu-agent"})
      )
    for: 1m
    keep_firing_for: 5m
    labels:
      severity: warning
    annotations:
      summary: Run {{ .Labels.run }} does not compute in the FP8 or FP4 that it should
      description: 'Check the recipe, the autocast block and --transformer-impl.{{ range printf `group by (reason) (mfu_finding{kind="precision_fallback", run=%q, hostname=%q, reason!=""})` .Labels.run .Labels.hostname | query }} Reason: {{ .Labels.reason }}.{{ end }}'
  - alert: MfuInputWait
    expr: |-
      max by (job, namespace, run, severity, hostname, rank, UUID, owner, job_namespace, simulated) (
        mfu_finding{job="mfu-agent", kind="input_wait", severity!="info"}
        * on (instance, run) group_left (owner, job_namespace, simulated)
          topk by (instance, run) (1, mfu_run_info{job="mfu-agent"})
      )
    for: 2m
    keep_firing_for: 5m
    labels:
      severity: warning
    annotations:
      summary: Run {{ .Labels.run }} waits for its input{{ with .Labels.hostname }} on {{ . }}{{ end }}{{ with .Labels.rank }}, rank {{ . }}{{ end }}{{ with .Labels.UUID }} ({{ . }}){{ end }}
      description: Its data loader has fallen behind. Check the storage, and the loader's workers.
  - alert: MfuGcPauses
    expr: |-
      max by (job, namespace, run, severity, hostname, rank, UUID, owner, job_namespace, simulated) (
        mfu_finding{job="mfu-agent", kind="gc_pauses", severity!="info"}
        * on (instance, run) group_left (owner, job_namespace, simulated)
          topk by (instance, run) (1, mfu_run_info{job="mfu-agent"})
      )
    for: 2m
    keep_firing_for: 5m
    labels:
      severity: warning
    annotations:
      summary: Run {{ .Labels.run }} pauses for garbage collection{{ with .Labels.hostname }} on {{ . }}{{ end }}{{ with .Labels.rank }}, rank {{ . }}{{ end }}{{ with .Labels.UUID }} ({{ . }}){{ end }}
      description: Python's collections have grown. Freeze the heap, or collect on all ranks together.
  - alert: MfuRecompiling
    expr: |-
      max by (job, namespace, run, severity, hostname, rank, UUID, owner, job_namespace, simulated) (
        mfu_finding{job="mfu-agent", kind="recompiling", severity!="info"}
        * on (instance, run) group_left (owner, job_namespace, simulated)
          topk by (instance, run) (1, mfu_run_info{job="mfu-agent"})
      )
    for: 2m
    keep_firing_for: 5m
    labels:
      severity: warning
    annotations:
      summary: Run {{ .Labels.run }} compiles again and again{{ with .Labels.hostname }} on {{ . }}{{ end }}{{ with .Labels.rank }}, rank {{ . }}{{ end }}{{ with .Labels.UUID }} ({{ . }}){{ end }}
      description: A shape or a value keeps changing under torch.compile. The finding quotes the guard.
  - alert: MfuCpuStarved
    expr: |-
      max by (job, namespace, run, severity, hostname, rank, UUID, owner, job_namespace, simulated) (
        mfu_finding{job="mfu-agent", kind="cpu_starved", severity!="info"}
        * on (instance, run) group_left (owner, job_namespace, simulated)
          topk by (instance, run) (1, mfu_run_info{job="mfu-agent"})
      )
    for: 2m
    keep_firing_for: 5m
    labels:
      severity: warning
    annotations:
      summary: Run {{ .Labels.run }} lacks CPU time{{ with .Labels.hostname }} on {{ . }}{{ end }}{{ with .Labels.rank }}, rank {{ . }}{{ end }}{{ with .Labels.UUID }} ({{ . }}){{ end }}
      description: 'Its training threads wait for a CPU. Check the quota, the pinning and the neighbours.{{ range printf `group by (reason) (mfu_finding{kind="cpu_starved", severity!="info", run=%q, hostname=%q, reason!=""})` .Labels.run .Labels.hostname | query }} Reason: {{ .Labels.reason }}.{{ end }}'
  - alert: MfuImplausible
    expr: |-
      max by (job, namespace, run, severity, hostname, rank, UUID, owner, job_namespace, simulated) (
        mfu_finding{job="mfu-agent", kind="implausible_mfu"}
        * on (instance, run) group_left (owner, job_namespace, simulated)
          topk by (instance, run) (1, mfu_run_info{job="mfu-agent"})
      )
    for: 5m
    keep_firing_for: 5m
    labels:
      severity: warning
    annotations:
      summary: Run {{ .Labels.run }} reads an MFU above 100%
      description: Its tokens, FLOPs or step time are miscounted, so it is left out of the cluster's MFU. Check token_scope and model_parallel_size.
  - alert: MfuDropSudden
    expr: |-
      max by (job, namespace, run, severity, hostname, rank, UUID, owner, job_namespace, simulated) (
        mfu_finding_cost_ratio{job="mfu-agent", kind="mfu_drop", reason="sudden"}
        * on (instance, run) group_left (owner, job_namespace, simulated)
          topk by (instance, run) (1, mfu_run_info{job="mfu-agent"})
      )
    for: 3m
    keep_firing_for: 3m
    labels:
      severity: warning
    annotations:
      summary: 'Run {{ .Labels.run }}: MFU fell by {{ humanizePercentage .Value }}'
      description: Steps got slower. Look at the run's other findings, the network and recent changes.
  - alert: MfuDropSlow
    expr: |-
      max by (job, namespace, run, severity, hostname, rank, UUID, owner, job_namespace, simulated) (
        mfu_finding_cost_ratio{job="mfu-agent", kind="mfu_drop", reason="slow", severity!="info"}
        * on (instance, run) group_left (owner, job_namespace, simulated)
          topk by (instance, run) (1, mfu_run_info{job="mfu-agent"})
      )
    for: 10m
    labels:
      severity: warning
    annotations:
      summary: 'Run {{ .Labels.run }}: MFU has decayed by {{ humanizePercentage .Value }}'
      description: Steps have been slower for half an hour. Look at new nodes, garbage collection, memory and heat.
  - alert: MfuGoodputDrop
    expr: |-
      max by (job, namespace, run, severity, hostname, rank, UUID, owner, job_namespace, simulated) (
        mfu_finding_cost_ratio{job="mfu-agent", kind="goodput_drop"}
        * on (instance, run) group_left (owner, job_namespace, simulated)
          topk by (instance, run) (1, mfu_run_info{job="mfu-agent"})
      )
    for: 5m
    labels:
      severity: warning
    annotations:
      summary: 'Run {{ .Labels.run }}: goodput fell by {{ humanizePercentage .Value }}'
      description: The time between steps grew. Look at data loading, logging and checkpoints.
  - alert: MfuBelowFloor
    expr: |-
      (
        sum by (job, namespace, run) (rate(mfu_used_flops_total{job="mfu-agent", basis="bf16"}[30m]))
        / (sum by (job, namespace, run) (rate(mfu_available_flops_total{job="mfu-agent", basis="bf16"}[30m])) > 0)
        < 0.15
      )
      * on (job, namespace, run) group_right ()
      group by (job, namespace, run, owner, job_namespace, simulated) (
        (mfu_bf16_ratio{job="mfu-agent"} > 0 < 0.15)
        * on (instance, run) group_left (owner, job_namespace, simulated)
          topk by (instance, run) (1, mfu_run_info{job="mfu-agent"})
      )
    for: 15m
    keep_firing_for: 2m
    labels:
      severity: warning
    annotations:
      summary: Run {{ .Labels.run }} has an MFU of only {{ humanizePercentage .Value }}
      description: It is under the site's floor. The dashboard's loss breakdown shows what it loses.
  - alert: MfuAggregatorDown
    expr: |-
      up{job="mfu-agent"} == 0
      or absent(up{job="mfu-agent"})
    for: 3m
    labels:
      severity: critical
    annotations:
      summary: 'An mfu-agent aggregator is {{ with .Labels.instance }}down: {{ . }}{{ else }}missing{{ end }}'
      description: Its runs train on, but none of them can alert until it is back. Read its log, and Prometheus's targets page.
