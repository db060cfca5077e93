# Prometheus alerting rules for a scrape job named sandboxd. docs/operations.md says how to respond to each
# alert.
groups:
  - name: sandboxd
    rules:
      - alert: SandboxdDown
        expr: up{job="sandboxd"} == 0
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "sandboxd on {{ $labels.instance }} does not answer"}
      - alert: SandboxdCannotKeepRecords
        expr: increase(sandboxd_refusals_total{reason=~"AUDIT_UNAVAILABLE|STATE_DISK_FULL"}[5m]) > 0
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.instance }} refuses work with {{ $labels.reason }}"}
      - alert: SandboxdStateDiskLow
        expr: sandboxd_state_disk_free_bytes < 2 * 1024 ^ 3
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "The state disk of {{ $labels.instance }} has under 2 GiB free"}
      - alert: SandboxdHostFaults
        expr: increase(sandboxd_refusals_total{reason=~"INTERNAL|BACKEND_UNAVAILABLE"}[10m]) > 0
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} fails requests with {{ $labels.reason }}"}
      - alert: SandboxdRunsLost
        expr: increase(sandboxd_runs_ended_total{cause="lost"}[10m]) > 0
        labels: {severity: warning}
        annotations: {summary: "Runs on {{ $labels.instance }} have died or stopped answering"}
      - alert: SandboxdNearlyFull
        expr: sandboxd_capacity_used_ratio > 0.9
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "Over 90% of the {{ $labels.resource }} of {{ $labels.instance }} is committed to Runs"}
      - alert: SandboxdSlowCreates
        expr: >-
          histogram_quantile(0.5, rate(sandboxd_request_duration_seconds_bucket{method="CreateRun"}[10m])) > 2
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "Half the Runs on {{ $labels.instance }} take over 2 s to create"}
      - alert: SandboxdLeftDraining
        expr: sandboxd_draining == 1
        for: 24h
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} has taken no new Run for a day"}
