# What each alert watches and says. templates/_rules.tpl makes the rules from it.
#
#   finding         label matchers for the aggregator's finding
#   metric          where the alert's value comes from, if not mfu_finding
#   cause           it mutes other alerts, and so fires on for alerts.keepFiringFor
#   keepFiringFor   for an effect: it ends before its causes, and after what it mutes
#   grafana         it is also a Grafana alert

# These stand for WHERE and REASON below.
where: >-
  {{ with .Labels.hostname }} on {{ . }}{{ end }}{{ with .Labels.rank }}, rank {{ . }}{{ end
  }}{{ with .Labels.UUID }} ({{ . }}){{ end }}
reason: >-
  {{ range printf `group by (reason) (mfu_finding{FINDING, run=%q, hostname=%q, reason!=""})`
  .Labels.run .Labels.hostname | query }} Reason: {{ .Labels.reason }}.{{ end }}

alerts:
  - name: MfuGpuLost
    finding: kind="gpu_lost"
    cause: true
    summary: "Run {{ .Labels.run }} lost a GPUWHERE"
    description: NVML says that the GPU is lost. Drain the node and read its Xid log.
  - name: MfuGpuFault
    finding: kind="gpu_fault"
    keepFiringFor: 5m
    summary: "Run {{ .Labels.run }} has a faulty GPUWHERE"
    description: >-
      The driver reported a fault. {{ if eq .Labels.severity "critical" }}Save a checkpoint and
      drain the node.{{ else }}The node may be sound: read the finding's advice.{{ end }}REASON
  - name: MfuLinkDegraded
    finding: kind="link_degraded", severity!="info"
    summary: "Run {{ .Labels.run }} has a degraded linkWHERE"
    description: A PCIe link has narrowed, NVLink has errors, or an InfiniBand port flaps.REASON
  - name: MfuRankLost
    finding: kind="rank_lost"
    cause: true
    summary: "Run {{ .Labels.run }} failedWHERE"
    description: That rank left first, and the others followed. Read its log first.REASON
  - name: MfuRunStalled
    finding: kind="stalled"
    cause: true
    summary: "Run {{ .Labels.run }} has stalledWHERE"
    description: The run holds its GPUs and takes no steps. The status page has the rank, the line and the stacks.REASON
  - name: MfuUpdatesSkipped
    finding: kind="skipped_updates", severity!="info"
    summary: "Run {{ .Labels.run }} throws its updates away"
    description: Its gradients are not finite, so it learns little or nothing. Go back to an earlier checkpoint.
  - name: MfuMemoryGrowth
    finding: kind="memory_growth"
    summary: "Run {{ .Labels.run }} is running out of memoryWHERE"
    description: Its memory climbs steadily toward the limit. Save a checkpoint. The status page says how long is left.REASON
  - name: MfuRanksUnreachable
    finding: kind="agent_unreachable"
    summary: "Run {{ .Labels.run }} does not reportWHERE"
    description: Training may be going on. Check that its nodes are up and can reach the aggregator.
  - name: MfuGpuThrottled
    finding: kind="throttled", severity!="info"
    cause: true
    grafana: true
    summary: "Run {{ .Labels.run }} has a throttled GPUWHERE"
    description: Its clock is held down. Check the node's cooling, power and clock settings.REASON
  - name: MfuStraggler
    finding: kind="straggler", severity!="info"
    cause: true
    summary: "Run {{ .Labels.run }} has a stragglerWHERE"
    description: It takes longer than its peers for the same work, and its clock is not why. Look for another process on its GPU, and for a starved CPU.
  - name: MfuPrecisionFallback
    finding: kind="precision_fallback"
    cause: true
    summary: "Run {{ .Labels.run }} does not compute in the FP8 or FP4 that it should"
    description: Check the recipe, the autocast block and --transformer-impl.REASON
  - name: MfuInputWait
    finding: kind="input_wait", severity!="info"
    cause: true
    summary: "Run {{ .Labels.run }} waits for its inputWHERE"
    description: Its data loader has fallen behind. Check the storage, and the loader's workers.
  - name: MfuGcPauses
    finding: kind="gc_pauses", severity!="info"
    cause: true
    summary: "Run {{ .Labels.run }} pauses for garbage collectionWHERE"
    description: Python's collections have grown. Freeze the heap, or collect on all ranks together.
  - name: MfuRecompiling
    finding: kind="recompiling", severity!="info"
    cause: true
    summary: "Run {{ .Labels.run }} compiles again and againWHERE"
    description: A shape or a value keeps changing under torch.compile. The finding quotes the guard.
  - name: MfuCpuStarved
    finding: kind="cpu_starved", severity!="info"
    cause: true
    summary: "Run {{ .Labels.run }} lacks CPU timeWHERE"
    description: Its training threads wait for a CPU. Check the quota, the pinning and the neighbours.REASON
  - name: MfuImplausible
    finding: kind="implausible_mfu"
    cause: true
    summary: "Run {{ .Labels.run }} reads an MFU above 100%"
    description: Its tokens, FLOPs or step time are miscounted, so it is left out of the cluster's MFU. Check token_scope and model_parallel_size.
  - name: MfuDropSudden
    finding: kind="mfu_drop", reason="sudden"
    metric: mfu_finding_cost_ratio
    keepFiringFor: 3m
    grafana: true
    summary: "Run {{ .Labels.run }}: MFU fell by {{ humanizePercentage .Value }}"
    description: Steps got slower. Look at the run's other findings, the network and recent changes.
  - name: MfuDropSlow
    finding: kind="mfu_drop", reason="slow", severity!="info"
    metric: mfu_finding_cost_ratio
    grafana: true
    summary: "Run {{ .Labels.run }}: MFU has decayed by {{ humanizePercentage .Value }}"
    description: Steps have been slower for half an hour. Look at new nodes, garbage collection, memory and heat.
  - name: MfuGoodputDrop
    finding: kind="goodput_drop"
    metric: mfu_finding_cost_ratio
    summary: "Run {{ .Labels.run }}: goodput fell by {{ humanizePercentage .Value }}"
    description: The time between steps grew. Look at data loading, logging and checkpoints.
  - name: MfuBelowFloor
    keepFiringFor: 2m
    summary: "Run {{ .Labels.run }} has an MFU of only {{ humanizePercentage .Value }}"
    description: It is under the site's floor. The dashboard's loss breakdown shows what it loses.
  - name: MfuAggregatorDown
    summary: "An mfu-agent aggregator is {{ with .Labels.instance }}down: {{ . }}{{ else }}missing{{ end }}"
    description: Its runs train on, but none of them can alert until it is back. Read its log, and Prometheus's targets page.
