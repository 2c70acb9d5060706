# Prometheus alert rules for tower-ballast. The thresholds are starting points.
groups:
  - name: tower-ballast
    rules:
      - alert: BallastOutcomeUnknown
        expr: sum by (service) (increase(ballast_unknown_outcomes_total[15m])) > 0
        labels: { severity: critical }
        annotations:
          summary: "A call to {{ $labels.service }} that must not be repeated may have been applied"
          description: Find out from the backend before running it again. `ballast keys list` shows keyed calls.

      - alert: BallastBreakerRefusing
        expr: sum by (service) (rate(ballast_refusals_total{code="BreakerOpen"}[2m])) > 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "An open breaker is refusing calls to {{ $labels.service }}"
          description: "`ballast status` names the endpoints and the cause."

      - alert: BallastClusterBrake
        expr: max by (service, breaker) (ballast_breakers_open{kind="cluster"}) > 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "So many nodes of {{ $labels.service }} are down that its brake {{ $labels.breaker }} has tripped"
          description: "`ballast status` names the endpoints and the cause."

      - alert: BallastCallsFailing
        expr: |
          sum by (service, side) (rate(ballast_calls_total{outcome=~"failed|timeout"}[5m]))
            / sum by (service, side) (rate(ballast_calls_total[5m])) > 0.05
        for: 10m
        labels: { severity: critical }
        annotations:
          summary: "{{ $value | humanizePercentage }} of {{ $labels.side }} calls of {{ $labels.service }} fail"

      - alert: BallastKeyStoreDown
        expr: sum by (service) (rate(ballast_keyed_calls_total{outcome="unavailable"}[2m])) > 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "Keyed calls of {{ $labels.service }} do not run, because the store cannot be reached"

      - alert: BallastRetryBudgetSpent
        expr: sum by (service) (rate(ballast_give_ups_total{reason="budget"}[2m])) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Calls to {{ $labels.service }} fail without a retry, because the budget is spent"

      - alert: BallastRetriesHigh
        expr: |
          sum by (service) (rate(ballast_retries_total[5m]))
            / sum by (service) (rate(ballast_attempts_total[5m])) > 0.1
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value | humanizePercentage }} of attempts to {{ $labels.service }} are retries"
          description: Retries may be hiding a fault from callers.

      - alert: BallastBreakerOpen
        expr: sum by (service, breaker) (ballast_breakers_open) > 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "The breaker {{ $labels.breaker }} of {{ $labels.service }} is open"
          description: "`ballast status` names the endpoint and the cause."

      - alert: BallastQueueLong
        expr: sum by (service, cause) (ballast_calls_waiting) > 50
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value }} calls of {{ $labels.service }} are queued, waiting for: {{ $labels.cause }}"
          description: "`ballast status` shows the endpoint and its limit."

      - alert: BallastFallbackInUse
        expr: sum by (service, group) (rate(ballast_fallbacks_total[2m])) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Calls of {{ $labels.service }} go to fallback {{ $labels.group }}"
          description: "`ballast status` says what is wrong with the first choice."

      - alert: BallastBreakerFlapping
        expr: sum by (service, breaker, node) (increase(ballast_breaker_transitions_total{state="closed"}[30m])) > 3
        labels: { severity: warning }
        annotations:
          summary: "The breaker {{ $labels.breaker }} for {{ $labels.node }} of {{ $labels.service }} keeps closing and opening again"

      - alert: BallastShedding
        expr: sum by (service) (rate(ballast_refusals_total{code=~"ConcurrencyLimit|RateLimit|QueueFull"}[2m])) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Calls of {{ $labels.service }} are refused, because a limit has no room for them"
          description: "`ballast status` shows each limit and its queue."

      - alert: BallastFailuresInjected
        expr: sum by (service) (increase(ballast_injected_failures_total[5m])) > 0
        labels: { severity: warning }
        annotations:
          summary: "The policy of {{ $labels.service }} fails calls on purpose"
          description: Unless this is a test, remove its [inject] section and any variable that sets one.
