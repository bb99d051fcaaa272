# The Grafana dashboard. A panel's `size` is its width, of 24, and its height. Panels flow in
# order, and templates/_grafana.tpl gives each its place. No query needs the recording rules.
shared:
  - &row {type: row, size: [24, 1], collapsed: false, panels: []}
  - &graph
    type: timeseries
    size: [8, 8]
    options:
      legend: {showLegend: true, displayMode: list, placement: bottom, calcs: []}
      tooltip: {mode: multi, sort: desc}
  - &stat
    type: stat
    size: [4, 4]
    options:
      colorMode: none
      graphMode: none
      reduceOptions: {calcs: [lastNotNull], values: false}
  - &table {type: table, options: {showHeader: true, cellHeight: sm}}
  - &rows {instant: true, format: table}
  - &percent [{id: unit, value: percentunit}, {id: decimals, value: 1}]
  - &ratio {defaults: {unit: percentunit, min: 0, decimals: 1}, overrides: []}
  - &count {defaults: {unit: short, min: 0}, overrides: []}
  - &shares
    defaults:
      unit: percentunit
      min: 0
      max: 1
      custom: {fillOpacity: 70, lineWidth: 0, stacking: {mode: normal, group: A}}
    overrides: []
  - &open-run
    matcher: {id: byName, options: run}
    properties:
      - id: links
        value:
          - title: Show this run
            url: /d/mfu-agent?var-run=${__value.raw:percentencode}&${datasource:queryparam}&${__url_time_range}

dashboard:
  uid: mfu-agent
  title: Training MFU
  tags: [mfu-agent]
  schemaVersion: 39
  graphTooltip: 1
  refresh: 30s
  time: {from: now-1h, to: now}
  templating:
    list:
      - {name: datasource, label: Data source, type: datasource, query: prometheus}
      - name: run
        label: Run
        type: query
        datasource: {type: prometheus, uid: "${datasource}"}
        query: label_values(mfu_run_info, run)
        refresh: 2
        sort: 1
  panels:
    - <<: *table
      title: Largest losses of $run, and what to do
      description: >-
        The status page has the same advice with the job's own numbers. What is unexplained is
        the part rest of the loss breakdown, which `mfu-agent profile` explains.
      size: [24, 5]
      options: {showHeader: true, cellHeight: sm, sortBy: [{displayName: cost, desc: true}]}
      targets:
        - <<: *rows
          expr: >-
            max by (loss, advice) (mfu_verdict_cost_ratio{run="$run"}) or label_replace(label_replace(
            max(mfu_loss_ratio{run="$run", part="rest"}), "loss", "Unexplained", "", ""),
            "advice", "Run mfu-agent profile on one of the nodes.", "", "")
      transformations:
        - id: organize
          options:
            excludeByName: {Time: true}
            indexByName: {loss: 0, Value: 1, advice: 2}
            renameByName: {Value: cost}
      fieldConfig:
        defaults: {}
        overrides: [{matcher: {id: byName, options: cost}, properties: *percent}]

    - {<<: *row, title: Cluster}
    - <<: *graph
      title: Cluster MFU
      description: All runs on all aggregators, less simulated and implausible ones.
      fieldConfig: *ratio
      interval: 1m
      targets:
        - legendFormat: "{{basis}}"
          expr: >-
            sum by (basis) (rate(mfu_cluster_used_flops_total[$__rate_interval]))
            / (sum by (basis) (rate(mfu_cluster_available_flops_total[$__rate_interval])) > 0)
    - <<: *table
      title: Runs
      size: [16, 8]
      targets:
        - <<: *rows
          expr: >-
            group by (run, state, owner, model, layout, gpu) (mfu_run_state
            * on (instance, run) group_left (owner, model, layout, gpu)
            topk by (instance, run) (1, mfu_run_info))
        - {<<: *rows, expr: 'max by (run) (mfu_ranks{state="running"})'}
        - {<<: *rows, expr: max by (run) (mfu_ratio)}
        - {<<: *rows, expr: max by (run) (mfu_bf16_ratio)}
        - {<<: *rows, expr: max by (run) (mfu_goodput_ratio)}
        - {<<: *rows, expr: max by (run) (mfu_tokens_per_second)}
        - {<<: *rows, expr: max by (run) (mfu_at_least_ratio)}
      transformations:
        - {id: merge, options: {}}
        - id: organize
          options:
            excludeByName: {Time: true, Value: true, "Value #A": true}
            indexByName: {run: 0, state: 1, owner: 2}
            renameByName:
              "Value #B": ranks
              "Value #C": MFU
              "Value #D": 16-bit MFU
              "Value #E": goodput
              "Value #F": tokens/s
              "Value #G": MFU at least
      fieldConfig:
        defaults: {unit: short}
        overrides:
          - *open-run
          - {matcher: {id: byName, options: MFU}, properties: *percent}
          - {matcher: {id: byName, options: 16-bit MFU}, properties: *percent}
          - {matcher: {id: byName, options: MFU at least}, properties: *percent}
          - {matcher: {id: byName, options: goodput}, properties: *percent}
    - <<: *stat
      title: GPU-hours in the period
      description: Held by all runs, and lost outside their steps.
      size: [8, 8]
      fieldConfig: *count
      targets:
        - instant: true
          legendFormat: held
          expr: sum(increase(mfu_gpu_seconds_total[$__range])) / 3600
        - instant: true
          legendFormat: lost
          expr: sum(increase(mfu_gpu_seconds_total{part!="steps"}[$__range])) / 3600
    - <<: *table
      title: GPU-hours by run
      description: Over the period. Lost hours are start-up, phases, gaps, stalls and restarts.
      size: [16, 8]
      options: {showHeader: true, cellHeight: sm, sortBy: [{displayName: lost, desc: true}]}
      targets:
        - {<<: *rows, expr: 'sum by (run) (increase(mfu_gpu_seconds_total[$__range])) / 3600'}
        - <<: *rows
          expr: sum by (run) (increase(mfu_gpu_seconds_total{part!="steps"}[$__range])) / 3600
      transformations:
        - {id: merge, options: {}}
        - id: organize
          options:
            excludeByName: {Time: true}
            renameByName: {"Value #A": held, "Value #B": lost}
      fieldConfig: {defaults: {unit: short, decimals: 1}, overrides: [*open-run]}
    - <<: *table
      title: Open findings
      description: Of all runs. The aggregator's status page has each one's full message.
      size: [24, 6]
      targets:
        - <<: *rows
          expr: group by (run, kind, severity, reason, hostname, rank, UUID) (mfu_finding)
        - <<: *rows
          expr: max by (run, kind, severity, reason, hostname, rank, UUID) (mfu_finding_cost_ratio)
      transformations:
        - {id: merge, options: {}}
        - id: organize
          options:
            excludeByName: {Time: true, Value: true, "Value #A": true}
            indexByName: {run: 0, kind: 1, severity: 2, reason: 3, hostname: 4, rank: 5, UUID: 6}
            renameByName: {"Value #B": cost}
      fieldConfig:
        defaults: {}
        overrides: [*open-run, {matcher: {id: byName, options: cost}, properties: *percent}]

    - {<<: *row, title: Run $run}
    - <<: *stat
      title: MFU over the period
      size: [12, 4]
      fieldConfig: *ratio
      targets:
        - instant: true
          legendFormat: "{{basis}}"
          expr: >-
            sum by (basis) (increase(mfu_used_flops_total{run="$run"}[$__range]))
            / (sum by (basis) (increase(mfu_available_flops_total{run="$run"}[$__range])) > 0)
    - <<: *stat
      title: GPU-hours in the period, by use
      size: [12, 4]
      fieldConfig: *count
      targets:
        - instant: true
          legendFormat: "{{part}}"
          expr: sum by (part) (increase(mfu_gpu_seconds_total{run="$run"}[$__range])) / 3600
    - <<: *stat
      title: Tokens in the period
      size: [8, 4]
      fieldConfig: *count
      targets: [{instant: true, expr: 'sum(increase(mfu_tokens_total{run="$run"}[$__range]))'}]
    - <<: *stat
      title: Since the last step
      size: [8, 4]
      fieldConfig: {defaults: {unit: s, decimals: 0}, overrides: []}
      targets:
        - instant: true
          expr: clamp_min(time() - max(mfu_last_step_timestamp_seconds{run="$run"}), 0)
    - <<: *stat
      title: Throttled GPUs
      size: [8, 4]
      fieldConfig: *count
      targets: [{instant: true, expr: 'max(mfu_throttled_gpus{run="$run"})'}]
    - <<: *graph
      title: MFU
      description: >-
        At the measured clock, MFU shows how well the software uses the silicon. At boost, it
        shows throttling too. The 16-bit ratio compares with papers, and drops are measured on it.
      fieldConfig: *ratio
      targets:
        - {legendFormat: measured clock, expr: 'max(mfu_ratio{run="$run"})'}
        - {legendFormat: boost clock, expr: 'max(mfu_datasheet_ratio{run="$run"})'}
        - {legendFormat: 16-bit, expr: 'max(mfu_bf16_ratio{run="$run"})'}
        - {legendFormat: at least, expr: 'max(mfu_at_least_ratio{run="$run"})'}
        - {legendFormat: baseline, expr: 'max(mfu_baseline_ratio{run="$run"})'}
        - {legendFormat: HFU, expr: 'max(mfu_hardware_ratio{run="$run"})'}
    - <<: *graph
      title: Tokens per second
      fieldConfig: *count
      targets:
        - {legendFormat: inside steps, expr: 'max(mfu_tokens_per_second{run="$run"})'}
        - {legendFormat: over wall time, expr: 'sum(rate(mfu_tokens_total{run="$run"}[5m]))'}
    - <<: *graph
      title: Step time
      fieldConfig: {defaults: {unit: s, min: 0}, overrides: []}
      interval: 15s
      targets:
        - legendFormat: mean
          expr: >-
            sum(rate(mfu_step_seconds_sum{run="$run"}[$__rate_interval]))
            / (sum(rate(mfu_step_seconds_count{run="$run"}[$__rate_interval])) > 0)
    - <<: *graph
      title: Parts of a step
      description: On the GPU of the rank that waits least for the others.
      size: [12, 8]
      fieldConfig:
        defaults:
          unit: s
          min: 0
          custom: {fillOpacity: 70, lineWidth: 0, stacking: {mode: normal, group: A}}
        overrides: []
      targets:
        - {legendFormat: "{{part}}", expr: 'max by (part) (mfu_step_part_seconds{run="$run"})'}
    - <<: *graph
      title: Loss breakdown
      size: [12, 8]
      description: Where the peak over wall time goes. The parts add up to 100%.
      fieldConfig: *shares
      targets:
        - legendFormat: "{{part}}"
          expr: max by (part) (mfu_loss_ratio{run="$run", part!="phase"})
        - legendFormat: "phase {{phase}}"
          expr: max by (phase) (mfu_loss_ratio{run="$run", part="phase"})
    - <<: *graph
      title: Goodput
      size: [12, 8]
      description: The share of wall time inside steps.
      fieldConfig: *ratio
      targets: [{legendFormat: goodput, expr: 'max(mfu_goodput_ratio{run="$run"})'}]
    - <<: *graph
      title: Tensor cores against HFU
      size: [12, 8]
      description: >-
        The GPUs' own measure of their tensor cores' activity in steps, on Hopper and later. It
        should be a little above HFU, which comes from the counted FLOPs.
      fieldConfig: *ratio
      targets:
        - {legendFormat: tensor cores active, expr: 'max(mfu_tensor_ratio{run="$run"})'}
        - {legendFormat: HFU, expr: 'max(mfu_hardware_ratio{run="$run"})'}
    - <<: *graph
      title: Rest of the step
      size: [12, 8]
      description: The loss breakdown's part rest, split by the GPUs' activity.
      fieldConfig: *ratio
      targets:
        - {legendFormat: "{{part}}", expr: 'max by (part) (mfu_rest_loss_ratio{run="$run"})'}
    - <<: *graph
      title: Account of the newest profile
      size: [12, 8]
      description: Each part's share of the steps that `mfu-agent profile` recorded.
      fieldConfig: *ratio
      targets:
        - {legendFormat: "{{part}}", expr: 'max by (part) (mfu_profile_ratio{run="$run"}) > 0'}
    - <<: *graph
      title: Activity of the GPUs
      size: [12, 8]
      description: The mean over the GPUs that have series, over wall time.
      fieldConfig: *ratio
      targets:
        - {legendFormat: SMs, expr: 'avg(mfu_gpu_sm_active_ratio{run="$run"})'}
        - {legendFormat: tensor cores, expr: 'avg(mfu_gpu_tensor_active_ratio{run="$run"})'}
        - {legendFormat: memory bandwidth, expr: 'avg(mfu_gpu_dram_active_ratio{run="$run"})'}
    - <<: *graph
      title: Precision mix
      size: [12, 8]
      description: The share of model FLOPs that ran at each precision.
      fieldConfig: *shares
      targets:
        - legendFormat: "{{precision}}"
          expr: max by (precision) (mfu_precision_ratio{run="$run"})

    - {<<: *row, title: GPUs of $run}
    - <<: *graph
      title: SM clock against boost
      description: The newest samples. A large run exports only its worst GPUs.
      size: [12, 8]
      fieldConfig: {defaults: {unit: hertz}, overrides: []}
      targets:
        - {legendFormat: boost, expr: 'max(mfu_gpu_boost_clock_hertz{run="$run"})'}
        - {legendFormat: fastest, expr: 'max(mfu_gpu_sm_clock_hertz{run="$run"})'}
        - {legendFormat: median, expr: 'quantile(0.5, mfu_gpu_sm_clock_hertz{run="$run"})'}
        - {legendFormat: slowest, expr: 'min(mfu_gpu_sm_clock_hertz{run="$run"})'}
    - <<: *graph
      title: Share of boost during steps
      description: Percentiles over all of the run's GPUs.
      size: [12, 8]
      fieldConfig: {defaults: {unit: percentunit}, overrides: []}
      targets:
        - legendFormat: "p{{percentile}}"
          expr: max by (percentile) (mfu_boost_spread_ratio{run="$run"})
    - <<: *table
      title: Worst GPUs
      description: The ten with the lowest clocks during steps.
      size: [24, 10]
      options: {showHeader: true, cellHeight: sm, sortBy: [{displayName: of boost, desc: false}]}
      targets:
        - <<: *rows
          expr: bottomk(10, max by (hostname, rank, UUID) (mfu_gpu_boost_ratio{run="$run"}))
        - <<: *rows
          expr: >-
            max by (hostname, rank, UUID) (mfu_gpu_temperature_celsius{run="$run"}) and on (rank)
            bottomk(10, max by (hostname, rank, UUID) (mfu_gpu_boost_ratio{run="$run"}))
        - <<: *rows
          expr: >-
            max by (hostname, rank, UUID) (mfu_gpu_power_watts{run="$run"}) and on (rank)
            bottomk(10, max by (hostname, rank, UUID) (mfu_gpu_boost_ratio{run="$run"}))
        - <<: *rows
          expr: >-
            group by (hostname, rank, UUID, reason) (mfu_gpu_throttled{run="$run"}) and on (rank)
            bottomk(10, max by (hostname, rank, UUID) (mfu_gpu_boost_ratio{run="$run"}))
      transformations:
        - {id: merge, options: {}}
        - id: organize
          options:
            excludeByName: {Time: true, "Value #D": true}
            indexByName: {hostname: 0, rank: 1, UUID: 2}
            renameByName:
              "Value #A": of boost
              "Value #B": temperature
              "Value #C": power
              reason: throttled by
      fieldConfig:
        defaults: {}
        overrides:
          - {matcher: {id: byName, options: of boost}, properties: *percent}
          - {matcher: {id: byName, options: temperature}, properties: [{id: unit, value: celsius}]}
          - {matcher: {id: byName, options: power}, properties: [{id: unit, value: watt}]}
