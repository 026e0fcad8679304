# Prometheus rules for `capacity serve`. They expect the scrape job to be named capacity.
# Every service reports every pool, so pools and work are reduced over the instances.
groups:
  - name: capacity
    rules:
      - alert: CapacityServiceDown
        expr: up{job="capacity"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} can't be scraped"
          action: Ask its /healthz. A 503 means that the ledger is away, and a 200 that the scrape's token may be revoked.

      - alert: CapacityPoolDown
        expr: max by (pool) (capacity_pool_state{state="down"}) == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.pool }} is down"
          action: "`capacity pool show` gives the reason."

      - alert: CapacityAgentDown
        expr: max by (agent, host) (capacity_agent_up) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The agent of {{ $labels.host }} can't be called"
          action: "`capacity agent list` gives the reason. If the host was retired, run `capacity agent forget`."

      - alert: CapacityAgentBackendDown
        # Its pools stay up while another agent serves it.
        expr: >
          max by (agent, host, backend) (capacity_agent_backend_up) == 0
          and on (agent) capacity_agent_up == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The agent of {{ $labels.host }} can't use {{ $labels.backend }}"
          action: "`capacity agent list` gives the reason."

      - alert: CapacityAgentVersionsDiffer
        expr: count(count by (version) (capacity_agent_info)) > 1
        for: 1d
        labels: {severity: warning}
        annotations:
          summary: The agents have run different versions for a day
          action: "Finish the upgrade. `capacity agent list` has each one's version."

      - alert: CapacityBrokerDown
        expr: capacity_broker_up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} can't reach the message broker"
          action: "Requests that need an agent get a 503. `capacity pool list` gives the cause."

      - alert: CapacityReportStale
        # Ten times the default report_interval.
        expr: >
          min by (pool) (capacity_pool_report_age_seconds) > 600
          unless on (pool) capacity_pool_state{state="down"} == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pool }} has not reported for over ten minutes"
          action: Run `capacity pool refresh`, and check that the capacity collector is enabled.

      - alert: CapacityPoolNearlyFull
        expr: >
          min by (pool) (capacity_pool_room_bytes / capacity_pool_limit_bytes) < 0.1
          and on (pool) capacity_pool_state{state="up"} == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pool }} has room for less than a tenth of its limit"
          action: Add space, or run `capacity rebalance plan`.

      - alert: CapacityThinPoolFilling
        expr: >
          min by (pool) (capacity_pool_available_bytes / capacity_pool_size_bytes) < 0.1
          and on (pool) capacity_pool_provisioned_bytes - capacity_pool_allocated_bytes > capacity_pool_available_bytes
          and on (pool) capacity_pool_thin == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.pool }} is over 90% written, and has promised more than is left"
          action: Writes will fail when it is full. Add space or move volumes out now.

      - alert: CapacityPoolWillFill
        # One that is full already has the alerts above. Raise the 30 days to your time for getting disks.
        expr: 0 < min by (pool) (capacity_pool_until_full_seconds{bound="likely"}) < 30 * 86400
        for: 6h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pool }} will be full in {{ $value | humanizeDuration }}"
          action: "`capacity pool forecast` has the range, and what runs out. Add space, or move volumes out."

      - alert: CapacityCleanupStuck
        # The count drops for a moment each time that reconcile tries again.
        expr: max(max_over_time(capacity_stuck_cleanups[3m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Copies that should be gone still hold space
          action: "`capacity reconcile` says why they can't be deleted."

      - alert: CapacityWorkStuck
        expr: max by (state) (max_over_time(capacity_work_overdue{state=~"creating|filling|extending|copying|mirroring|pivoting|reverting|trashing|undeleting"}[3m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Interrupted work is still {{ $labels.state }}"
          action: "`capacity reconcile` says why it can't be finished."

      - alert: CapacityRefusing
        expr: sum(increase(capacity_refusals_total{reason="no_valid_pool"}[15m])) > 5
        labels: {severity: warning}
        annotations:
          summary: Requests are being refused because no pool can take them
          action: "`capacity trace list` has the refusals, and `capacity trace show` what would make one fit."

      - alert: CapacityBackendsFailing
        expr: sum(increase(capacity_reschedules_total[15m])) > 5
        labels: {severity: warning}
        annotations:
          summary: Creates are failing on their first pool
          action: "`capacity trace list` has each failure's pool and cause."

      - alert: CapacityApiErrors
        expr: >
          sum(rate(capacity_http_requests_total{code=~"5.."}[5m])) / sum(rate(capacity_http_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Over 5% of requests fail
          action: The service's log has each failure's cause.
