# For `promtool test rules`. Each case lists all the alerts that fire, so it also shows which stay quiet.
rule_files: [../../etc/alerts.yml]
tests:
  - name: a service that is away for a minute is no alert, and one that stays away is
    interval: 1m
    input_series:
      - {series: 'up{job="capacity", instance="blip"}', values: 1 1 0 1 1 1}
      - {series: 'up{job="capacity", instance="gone"}', values: 1 0x4}
      - {series: 'up{job="other", instance="theirs"}', values: 0x5}
    promql_expr_test:
      - eval_time: 4m
        expr: &firing count without (alertstate, severity, job) (ALERTS{alertstate="firing"})
        exp_samples:
          - {labels: '{alertname="CapacityServiceDown", instance="gone"}', value: 1}

  - name: a pool that is down is one alert, though it is also stale, has no room, and is seen by two services
    interval: 1m
    input_series:
      - {series: 'capacity_pool_state{pool="a", state="down", instance="1"}', values: 1x30}
      - {series: 'capacity_pool_state{pool="a", state="down", instance="2"}', values: 1x30}
      - {series: 'capacity_pool_state{pool="a", state="up", instance="1"}', values: 0x30}
      - {series: 'capacity_pool_report_age_seconds{pool="a", instance="1"}', values: 0+60x30}
      - {series: 'capacity_pool_room_bytes{pool="a", instance="1"}', values: 0x30}
      - {series: 'capacity_pool_limit_bytes{pool="a", instance="1"}', values: 100x30}
      - {series: 'capacity_pool_state{pool="stale", state="down"}', values: 0x30}
      - {series: 'capacity_pool_report_age_seconds{pool="stale"}', values: 0+60x30}
      - {series: 'capacity_pool_report_age_seconds{pool="fresh"}', values: 59x30}
    promql_expr_test:
      - eval_time: 20m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="CapacityPoolDown", pool="a"}', value: 1}
          - {labels: '{alertname="CapacityReportStale", pool="stale"}', value: 1}

  - name: little room is an alert
    interval: 1m
    input_series:
      - {series: 'capacity_pool_state{pool="full", state="up"}', values: 1x20}
      - {series: 'capacity_pool_room_bytes{pool="full"}', values: 9x20}
      - {series: 'capacity_pool_limit_bytes{pool="full"}', values: 100x20}
      - {series: 'capacity_pool_state{pool="roomy", state="up"}', values: 1x20}
      - {series: 'capacity_pool_room_bytes{pool="roomy"}', values: 10x20}
      - {series: 'capacity_pool_limit_bytes{pool="roomy"}', values: 100x20}
    promql_expr_test:
      - eval_time: 16m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="CapacityPoolNearlyFull", pool="full"}', value: 1}

  - name: a thin pool that fills up is an alert only if it can't keep its promises
    interval: 1m
    input_series:
      - {series: 'capacity_pool_thin{pool="over"}', values: 1x5}
      - {series: 'capacity_pool_size_bytes{pool="over"}', values: 100x5}
      - {series: 'capacity_pool_available_bytes{pool="over"}', values: 5x5}
      - {series: 'capacity_pool_allocated_bytes{pool="over"}', values: 95x5}
      - {series: 'capacity_pool_provisioned_bytes{pool="over"}', values: 150x5}
      - {series: 'capacity_pool_thin{pool="safe"}', values: 1x5}
      - {series: 'capacity_pool_size_bytes{pool="safe"}', values: 100x5}
      - {series: 'capacity_pool_available_bytes{pool="safe"}', values: 5x5}
      - {series: 'capacity_pool_allocated_bytes{pool="safe"}', values: 95x5}
      - {series: 'capacity_pool_provisioned_bytes{pool="safe"}', values: 100x5}
    promql_expr_test:
      - eval_time: 3m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="CapacityThinPoolFilling", pool="over"}', value: 1}

  - name: stuck work is an alert in spite of retries, and work that reconcile ends is none
    interval: 1m
    input_series:
      - {series: capacity_stuck_cleanups, values: 1x5 0 1x5 0 1x10}
      - {series: 'capacity_work_overdue{state="extending"}', values: 1x5 0 1x20}
      - {series: 'capacity_work_overdue{state="creating"}', values: 1 1 0x20}
    promql_expr_test:
      - eval_time: 16m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="CapacityCleanupStuck"}', value: 1}
          - {labels: '{alertname="CapacityWorkStuck", state="extending"}', value: 1}

  - name: refusals, reschedules and errors are alerts once they are frequent, and quotas and 4xx never
    interval: 1m
    input_series:
      - {series: 'capacity_refusals_total{reason="quota_exceeded"}', values: 0+9x40}
      - {series: 'capacity_refusals_total{reason="no_valid_pool"}', values: 0x9 1x9 2+1x20}
      - {series: capacity_reschedules_total, values: 0x9 1x9 2+1x20}
      - {series: 'capacity_http_requests_total{code="404"}', values: 0+100x40}
      - {series: 'capacity_http_requests_total{code="502"}', values: 0+1x19 20+10x20}
    promql_expr_test:
      - eval_time: 19m
        expr: *firing
        exp_samples: []
      - eval_time: 35m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="CapacityRefusing"}', value: 1}
          - {labels: '{alertname="CapacityBackendsFailing"}', value: 1}
          - {labels: '{alertname="CapacityApiErrors"}', value: 1}

  - name: an agent's restart is no alert, and one that stays down is one though its backend is down too
    interval: 1m
    input_series:
      - {series: 'capacity_agent_up{agent="1", host="restarted"}', values: 1x8 0 1x5}
      - {series: 'capacity_agent_up{agent="2", host="dead"}', values: 0x15}
      - {series: 'capacity_agent_backend_up{agent="2", host="dead", backend="a"}', values: 0x15}
      - {series: 'capacity_agent_up{agent="3", host="well"}', values: 1x15}
      - {series: 'capacity_agent_backend_up{agent="3", host="well", backend="b"}', values: 0x15}
      - {series: 'capacity_broker_up{instance="cut-off"}', values: 0x15}
      - {series: 'capacity_broker_up{instance="blip"}', values: 1x8 0 1x5}
    promql_expr_test:
      - eval_time: 9m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="CapacityAgentDown", agent="2", host="dead"}', value: 1}
          - {labels: '{alertname="CapacityAgentBackendDown", agent="3", host="well", backend="b"}', value: 1}
          - {labels: '{alertname="CapacityBrokerDown", instance="cut-off"}', value: 1}

  - name: an upgrade may take a day
    interval: 2m
    input_series:
      - {series: 'capacity_agent_info{agent="1", version="1"}', values: 1x750}
      - {series: 'capacity_agent_info{agent="2", version="2"}', values: 1x750}
    promql_expr_test:
      - eval_time: 23h
        expr: *firing
        exp_samples: []
      - eval_time: 25h
        expr: *firing
        exp_samples:
          - {labels: '{alertname="CapacityAgentVersionsDiffer"}', value: 1}

  - name: a pool that will fill within a month is an alert, but not one that is full, or only might fill
    interval: 1m
    input_series:
      - {series: 'capacity_pool_until_full_seconds{pool="soon", bound="likely"}', values: 2500000x400}
      - {series: 'capacity_pool_until_full_seconds{pool="full", bound="likely"}', values: 0x400}
      - {series: 'capacity_pool_until_full_seconds{pool="later", bound="likely"}', values: 2700000x400}
      - {series: 'capacity_pool_until_full_seconds{pool="later", bound="earliest"}', values: 100000x400}
    promql_expr_test:
      - eval_time: 370m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="CapacityPoolWillFill", pool="soon"}', value: 1}
