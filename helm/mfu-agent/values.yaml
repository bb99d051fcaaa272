# The chart's values. docs/deployment.md explains them.

# No image is published: build the Dockerfile, push it, and name it here.
image:
  repository: mfu-agent
  tag: ""  # The chart's appVersion.
  pullPolicy: IfNotPresent
imagePullSecrets: []  # Such as [{name: registry}].

# Aggregators. Each run reports to one of them.
shards: 1

# Any threshold or limit of `mfu-agent aggregator --help`, in camel case. For example:
#   dropSudden: 0.15
#   throttlePeerGap: 0.08
#   stallSeconds: 120
settings: {}

listenHost: 0.0.0.0  # "::" on an IPv6 or dual-stack cluster.
ports:
  grpc: 9470
  http: 9471
clusterDomain: cluster.local

# Each shard's own Service.
service:
  type: ClusterIP
  annotations: {}

# Existing Secrets in the release's namespace.
security:
  open: false  # True lets anyone report and read, and the chart then makes no secret.
  grpc:
    # For reports, runs and records. With no name, the chart makes FULLNAME-token and keeps it.
    token: {secretName: "", key: token}
    tls: {secretName: ""}  # With tls.crt and tls.key.
    clientCA: {secretName: "", key: ca.crt}  # Agents must show a certificate from it.
  http:
    token: {secretName: "", key: token}  # Another secret for HTTP, which /metrics needs too.
    tls:
      secretName: ""  # With tls.crt and tls.key.
      caKey: ca.crt  # The authority that Prometheus trusts, in that Secret. "" for a public one.
      serverName: ""  # A name in the certificate. By default FULLNAME.NAMESPACE.svc.

records:
  # "auto" gives each shard a claim of 10Gi where the cluster has a default storage class. It needs
  # the right to list storage classes, and `helm template` finds none. Or true, or false.
  enabled: auto
  # Each shard's own claim, such as {accessModes: [ReadWriteOnce], resources: {requests: {storage: 2Gi}}}.
  volumeClaimTemplate: {}
  # Or one volume for all shards, such as {persistentVolumeClaim: {claimName: mfu-records}}.
  volume: {}

# An existing Secret with a Slack or Mattermost URL, for a site with no Alertmanager.
webhook: {secretName: "", key: url}

networkPolicy:
  enabled: false
  grpcFrom: [{namespaceSelector: {}}]  # NetworkPolicy peers: the training pods.
  httpFrom: [{namespaceSelector: {}}]  # Prometheus, and whoever reads the status page.

# "auto" makes these two where the cluster has prometheus-operator's CRDs.
serviceMonitor:
  enabled: auto
  labels: {}
  interval: 15s
prometheusRule:
  enabled: auto
  labels: {}

alerts:
  # Label matchers for this release's targets. By default the ServiceMonitor's job and namespace.
  selector: ""
  labels: {}  # Added to every alert.
  runLabels: []  # More labels of mfu_run_info for alerts to carry, such as label_team.
  runbookUrl: ""  # Where you publish docs/runbook.md. With none, alerts have no runbook_url.
  floor: 0.15  # MfuBelowFloor's threshold, against the 16-bit peak.
  # A cause fires on for this long, to mute its fading effects and to outlast a restart.
  keepFiringFor: 5m
  # A severity of "finding" is the aggregator's: critical for a hardware fault or a real cost.
  # Such an alert's warnings have a name of their own, as MfuGpuThrottledWarning.
  rules:
    MfuGpuLost: {enabled: true, for: 0s, severity: critical}
    MfuGpuFault: {enabled: true, for: 0s, severity: finding}
    MfuLinkDegraded: {enabled: true, for: 1m, severity: warning}
    MfuRankLost: {enabled: true, for: 30s, severity: critical}
    MfuRunStalled: {enabled: true, for: 1m, severity: critical}
    MfuUpdatesSkipped: {enabled: true, for: 1m, severity: critical}
    MfuMemoryGrowth: {enabled: true, for: 1m, severity: warning}
    MfuRanksUnreachable: {enabled: true, for: 5m, severity: warning}
    MfuGpuThrottled: {enabled: true, for: 1m, severity: finding}
    MfuStraggler: {enabled: true, for: 1m, severity: finding}
    MfuPrecisionFallback: {enabled: true, for: 1m, severity: warning}
    MfuInputWait: {enabled: true, for: 2m, severity: warning}
    MfuGcPauses: {enabled: true, for: 2m, severity: warning}
    MfuRecompiling: {enabled: true, for: 2m, severity: warning}
    MfuCpuStarved: {enabled: true, for: 2m, severity: warning}
    MfuImplausible: {enabled: true, for: 5m, severity: warning}
    MfuDropSudden: {enabled: true, for: 3m, severity: warning}
    MfuDropSlow: {enabled: true, for: 10m, severity: warning}
    MfuGoodputDrop: {enabled: true, for: 5m, severity: warning}
    MfuBelowFloor: {enabled: true, for: 15m, severity: warning}
    MfuAggregatorDown: {enabled: true, for: 3m, severity: critical}

# ConfigMaps for Grafana's sidecars.
dashboard:
  enabled: true
  namespace: ""  # The release's.
  labels: {grafana_dashboard: "1"}
  annotations: {}
grafanaAlerts:
  enabled: false  # For a site that alerts from Grafana. With Alertmanager too, it pages twice.
  namespace: ""
  labels: {grafana_alert: "1"}
  datasourceUid: prometheus
  folder: mfu-agent

fullnameOverride: ""
commonLabels: {}  # On every resource.
annotations: {}  # On the StatefulSet.
podLabels: {}
podAnnotations: {}

resources:
  requests: {cpu: 500m, memory: 512Mi}
  limits: {memory: 2Gi}
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  seccompProfile: {type: RuntimeDefault}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
priorityClassName: ""
nodeSelector: {}
tolerations: []
affinity: {}
topologySpreadConstraints: []
