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
      - { series: 'ballast_breakers_open{service="well", breaker="default", kind="node"}', values: 0+0x57 1+0x2 }
      - { series: 'ballast_calls_waiting{service="sick", cause="concurrency"}', values: 126+0x60 }
      - { series: 'ballast_calls_waiting{service="well", cause="rate"}', values: 3+0x60 }
      - { series: 'ballast_fallbacks_total{service="sick", group="1"}', values: 0+1x60 }
      - { series: 'ballast_fallbacks_total{service="well", group="1"}', values: 0+0x20 4+0x39 }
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
      - expr: count by (service) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples:
          - { labels: '{service="sick"}', value: 13 }

  # The dashboard shows an opening whose series was never scraped at zero.
  - interval: 15s
    input_series:
      - { series: 'ballast_breaker_transitions_total{service="api", node="db", state="open"}', values: _x20 1+0x40 }
    promql_expr_test:
      - expr: &changes sum by (service, breaker, node, state) ((ballast_breaker_transitions_total{service=~"api"} unless ballast_breaker_transitions_total{service=~"api"} offset 1m) or increase(ballast_breaker_transitions_total{service=~"api"}[1m]))
        eval_time: 5m30s
        exp_samples:
          - { labels: '{service="api", node="db", state="open"}', value: 1 }
      - expr: *changes
        eval_time: 10m
        exp_samples:
          - { labels: '{service="api", node="db", state="open"}', value: 0 }
