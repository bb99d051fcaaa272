# One fault pages once: within a run, a cause mutes its effects. Add these to alertmanager.yml.
inhibit_rules:
  - source_matchers: [alertname = MfuGpuLost]
    target_matchers: [alertname =~ Mfu.+, alertname != MfuGpuLost]
    equal: [job, namespace, run]
  - source_matchers: [alertname = MfuRankLost]
    target_matchers: [alertname =~ MfuRunStalled|MfuRanksUnreachable]
    equal: [job, namespace, run]
  - source_matchers: [alertname = MfuRunStalled]
    target_matchers: [alertname = MfuRanksUnreachable]
    equal: [job, namespace, run]
  - source_matchers:
      - alertname =~ MfuRunStalled|MfuGpuThrottled|MfuStraggler|MfuPrecisionFallback|MfuImplausible
    target_matchers: [alertname =~ MfuDropSudden|MfuDropSlow|MfuBelowFloor]
    equal: [job, namespace, run]
  - source_matchers: [alertname = MfuRunStalled]
    target_matchers: [alertname = MfuGoodputDrop]
    equal: [job, namespace, run]
  - source_matchers: [alertname = MfuDropSudden]
    target_matchers: [alertname = MfuDropSlow]
    equal: [job, namespace, run]
  - source_matchers: [alertname =~ MfuDropSudden|MfuDropSlow]
    target_matchers: [alertname = MfuBelowFloor]
    equal: [job, namespace, run]
  # A slow host that turns critical leaves its warning firing for a while.
  - source_matchers: [alertname =~ MfuGpuThrottled|MfuStraggler, severity = critical]
    target_matchers: [alertname =~ MfuGpuThrottled|MfuStraggler, severity = warning]
    equal: [job, namespace, run, hostname]
