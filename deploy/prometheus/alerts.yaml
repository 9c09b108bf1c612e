# Alert rules for `cofferdam serve` and a fleet's gateways. They take the scrape job to be named "cofferdam".
groups:
  - name: cofferdam
    rules:
      - alert: CofferdamHostTainted
        expr: cofferdam_host_tainted == 1 or cofferdam_nodes{state="tainted"} > 0
        labels: {severity: critical}
        annotations:
          summary: A sandbox may have escaped. Follow "An incident" in docs/serve.md.
      - alert: CofferdamSandboxAlert
        expr: increase(cofferdam_alerts_total{severity=~"high|critical"}[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: A sandbox has tried to get out. The log's sandbox.alert names it and its tenant.
      - alert: CofferdamDown
        expr: up{job="cofferdam"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The server does not answer.
      - alert: CofferdamFailingRequests
        expr: sum by (instance) (rate(cofferdam_http_refusals_total{status=~"500|503"}[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Requests fail. The log's request.refused says why.
      - alert: CofferdamBadKeys
        expr: rate(cofferdam_http_refusals_total{status="401"}[5m]) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Someone keeps calling with a key or token that is not valid.
      - alert: CofferdamSlowCreates
        expr: histogram_quantile(0.99, rate(cofferdam_http_request_duration_seconds_bucket{route="create"}[10m])) > 5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: One create in a hundred takes more than five seconds.
      - alert: CofferdamNearCapacity
        expr: >-
          cofferdam_promised_sandboxes / cofferdam_capacity_sandboxes > 0.9
            or cofferdam_promised_memory_bytes / cofferdam_capacity_memory_bytes > 0.9
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Nine tenths of the host is promised to sandboxes.
      - alert: CofferdamLowMemory
        expr: cofferdam_host_memory_available_bytes / cofferdam_host_memory_bytes < 0.1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The host is short of memory.
      - alert: CofferdamLowDisk
        expr: cofferdam_state_disk_available_bytes / cofferdam_state_disk_bytes < 0.1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The state directory's disk is nearly full. Pauses and snapshots will fail.
      - alert: CofferdamSandboxesLost
        expr: increase(cofferdam_sandbox_ends_total{cause=~"lost|failed"}[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: A sandbox has ended through no doing of its tenant. See the log's sandbox.end.
      - alert: CofferdamSavesFailing
        expr: increase(cofferdam_save_failures_total[15m]) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A pause, a resume or the object store has failed.
      - alert: CofferdamStoreBehind
        expr: cofferdam_unpublished > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: This node has saved things that the object store lacks.
      - alert: CofferdamBootCacheChurn
        expr: increase(cofferdam_boot_cache_misses_total[1h]) > 30
        labels: {severity: warning}
        annotations:
          summary: More tenants and sizes are in use than the boot cache has places.
      - alert: CofferdamFrontEndRestarted
        expr: increase(cofferdam_front_end_restarts_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: The jailed front end has died, and was started again.
      - alert: CofferdamReloadFailed
        expr: cofferdam_reload_failed == 1
        labels: {severity: warning}
        annotations:
          summary: The last reload left the old certificates or tenants in place.
      - alert: CofferdamNodeSilent
        expr: cofferdam_nodes{state=~"silent|unreachable"} > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A gateway cannot reach a node.
