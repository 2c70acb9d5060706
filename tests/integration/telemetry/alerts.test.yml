# For `promtool test rules`: every alert fires for the sick service, and none for the well one.
rule_files: [../../../monitoring/alerts.yml]
tests:
  - interval: 30s
    input_series:
      - { series: 'ballast_calls_total{service="sick", side="client", outcome="ok"}', values: 0+90x60 }
      - { series: 'ballast_calls_total{service="sick", side="client", outcome="timeout"}', values: 0+10x60 }
      - { series: 'ballast_attempts_total{service="sick"}', values: 0+120x60 }
      - { series: 'ballast_retries_total{service="sick"}', values: 0+20x60 }
      - { series: 'ballast_unknown_outcomes_total{service="sick"}', values: 0+0x50 1+0x9 }
      - { series: 'ballast_refusals_total{service="sick", code="BreakerOpen"}', values: 0+1x60 }
      - { series: 'ballast_refusals_total{service="sick", code="ConcurrencyLimit"}', values: 0+1x60 }
      - { series: 'ballast_injected_failures_total{service="sick"}', values: 0+1x60 }
      - { series: 'ballast_give_ups_total{service="sick", reason="budget"}', values: 0+1x60 }
      - { series: 'ballast_keyed_calls_total{service="sick", outcome="unavailable"}', values: 0+1x60 }
      - { series: 'ballast_breaker_transitions_total{service="sick", node="db", state="closed"}', values: 0+1x60 }
      - { series: 'ballast_breakers_open{service="sick", breaker="brake", kind="cluster"}', values: 1+0x60 }
      - { series: 'ballast_breakers_open{service="well", breaker="brake", kind="cluster"}', values: 0+0x60 }
      - { series: 'ballast_breakers_open{service="well", breaker="default", kind="node"}', values: 1+0x60 }
      - { series: 'ballast_calls_total{service="well", side="client", outcome="ok"}', values: 0+79x60 }
      - { series: 'ballast_calls_total{service="well", side="client", outcome="rejected"}', values: 0+20x60 }
      - { series: 'ballast_calls_total{service="well", side="client", outcome="failed"}', values: 0+1x60 }
      - { series: 'ballast_attempts_total{service="well"}', values: 0+105x60 }
      - { series: 'ballast_retries_total{service="well"}', values: 0+5x60 }
      - { series: 'ballast_unknown_outcomes_total{service="well"}', values: 3+0x60 }
      - { series: 'ballast_refusals_total{service="well", code="NoConsent"}', values: 0+1x60 }
      - { series: 'ballast_injected_failures_total{service="well"}', values: 0+0x60 }
      - { series: 'ballast_give_ups_total{service="well", reason="permanent"}', values: 0+20x60 }
    promql_expr_test:
      - expr: count by (service, alertstate) (ALERTS)
        eval_time: 30m
        exp_samples:
          - { labels: '{service="sick", alertstate="firing"}', value: 10 }
