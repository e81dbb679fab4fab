groups:
  - name: pd-router
    rules:
      - alert: PdRouterDown
        expr: up{job=~".*pd-router.*"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Router {{ $labels.instance }} doesn't answer scrapes."
          action: "Check that its process runs, and read its log."

      - alert: PdRouterNotReady
        expr: pd_router_ready == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Router {{ $labels.instance }} has no usable engines."
          action: "GET /readiness says which pool is empty. Run pd-router doctor with the router's flags."

      - alert: PdRouterRequestsFailing
        expr: >-
          sum by (job) (rate(pd_router_requests_total{outcome=~"failed|cut"}[5m]))
          / sum by (job) (rate(pd_router_requests_total[5m])) > 0.02
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests fail."
          action: "GET /decisions?troubled=true, then /decisions/ID, names the engine and the cause."

      - alert: PdRouterRequestsRejected
        expr: >-
          sum by (job) (rate(pd_router_requests_total{outcome="rejected"}[5m]))
          / sum by (job) (rate(pd_router_requests_total[5m])) > 0.01
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests are turned away."
          action: "Add decode engines if their KV is full; otherwise raise --max-concurrent-requests or --queue-size."

      - alert: PdRouterEngineDown
        expr: >-
          min by (job, engine) (pd_router_engine_up)
          + max by (job, engine) (pd_router_engine_draining) == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "Engine {{ $labels.engine }} is unhealthy."
          action: "GET /workers gives the cause. Restart the engine, or remove it."

      - alert: PdRouterEngineStateStale
        expr: >-
          min by (job, engine) (pd_router_engine_state_source{source="ledger"}
          and on (job, instance) pd_router_info{state_mode!="off"}
          and on (job, instance, engine) pd_router_engine_up == 1) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Engine {{ $labels.engine }} is up, but has no live state."
          action: "Run pd-router doctor with the router's flags. Until then it is placed by the ledger."

      - alert: PdRouterStateStoreDown
        expr: pd_router_state_store_up == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "Router {{ $labels.instance }} can't read the state store."
          action: "Restore Redis or the folder; the router's log has the error. Requests are still served."

      - alert: PdRouterEngineAtKvWall
        expr: avg_over_time((max by (job, engine) (pd_router_engine_kv_used_ratio))[10m:1m]) > 0.9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Engine {{ $labels.engine }} stays at the KV wall."
          action: "Add decode engines or KV memory. If its pinned share is high, look for unclaimed hand-offs."

      - alert: PdRouterHandoffsMissing
        expr: >-
          sum by (job, engine) (rate(pd_router_missing_handoffs_total[5m]))
          / sum by (job, engine) (rate(pd_router_target_choices_total{leg="prefill"}[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Engine {{ $labels.engine }} prefills without handing KV over."
          action: "Make --kv-connector match the engine's --kv-transfer-config; pd-router doctor tests it."

      - alert: PdRouterHandoffsUnclaimed
        expr: >-
          sum by (job, engine) (rate(pd_router_unclaimed_handoffs_total{release!="released"}[5m]))
          / sum by (job, engine) (rate(pd_router_target_choices_total{leg="prefill"}[5m])) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "KV on {{ $labels.engine }} is left unread, and may stay pinned for its lease."
          action: "Look for failing decode engines in pd_router_leg_failures_total."

      - alert: PdRouterFallingBack
        expr: >-
          sum by (job) (rate(pd_router_fallbacks_total[5m]))
          / sum by (job) (rate(pd_router_plans_total[5m])) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of attempts run without their hand-off."
          action: "Check the prefill pool, and run pd-router doctor."

      - alert: PdRouterEventLoopLagging
        expr: histogram_quantile(0.9, rate(pd_router_event_loop_lag_seconds_bucket[5m])) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Router {{ $labels.instance }} is short of CPU, which delays every stream."
          action: "Give it a whole core, or add a router."

      - alert: PdRouterDecisionLogDropping
        expr: rate(pd_router_decision_log_dropped_total[5m]) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Router {{ $labels.instance }} is losing lines of its decision log."
          action: "Free space on its disk, or move --decision-log to a faster one."
