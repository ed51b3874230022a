rule_files: [rules.yaml]
tests:
  - name: a healthy service with careless callers raises nothing
    interval: 1m
    input_series:
      - { series: conceptserve_ready, values: 1x30 }
      - { series: 'conceptserve_requests_total{code="ok"}', values: 0+1000x30 }
      - { series: 'conceptserve_requests_total{code="invalid_image"}', values: 0+500x30 }
      - { series: 'conceptserve_requests_total{code="unavailable"}', values: 0+5x30 }
      - { series: 'conceptserve_requests_total{code="overloaded"}', values: 0+20x30 }
      - { series: 'conceptserve_request_seconds_bucket{le="1"}', values: 0+999x30 }
      - { series: 'conceptserve_request_seconds_bucket{le="+Inf"}', values: 0+1000x30 }
      - { series: conceptserve_cache_errors_total, values: 0 4x29 }
      - { series: conceptserve_result_log_errors_total, values: 0 4x29 }
      - { series: conceptserve_result_log_dropped_total, values: 0x30 }
      - { series: conceptserve_backend_restarts_total, values: 0 1x29 }
      - { series: 'conceptserve_bundle_reloads_total{result="ok"}', values: 0 1x29 }
    promql_expr_test:
      - { expr: 'ALERTS{alertstate="firing"}', eval_time: 20m, exp_samples: [] }
  - name: every fault raises its alert
    interval: 1m
    input_series:
      - { series: conceptserve_ready, values: 0x30 }
      - { series: 'conceptserve_requests_total{code="ok"}', values: 0+1000x30 }
      - { series: 'conceptserve_requests_total{code="unavailable"}', values: 0+50x30 }
      - { series: 'conceptserve_requests_total{code="overloaded"}', values: 0+100x30 }
      - { series: 'conceptserve_request_seconds_bucket{le="2.5"}', values: 0+900x30 }
      - { series: 'conceptserve_request_seconds_bucket{le="5"}', values: 0+1000x30 }
      - { series: 'conceptserve_request_seconds_bucket{le="+Inf"}', values: 0+1000x30 }
      - { series: 'conceptserve_images_total{code="explanation_failed"}', values: 0+1x30 }
      - { series: conceptserve_cache_errors_total, values: 0+60x30 }
      - { series: conceptserve_result_log_errors_total, values: 0+60x30 }
      - { series: conceptserve_result_log_dropped_total, values: 0x30 }
      - { series: conceptserve_backend_restarts_total, values: 0+1x30 }
      - { series: 'conceptserve_bundle_reloads_total{result="failed"}', values: 0 1x29 }
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - { labels: '{alertname="ConceptserveDown"}', value: 1 }
          - { labels: '{alertname="ConceptserveFailing"}', value: 1 }
          - { labels: '{alertname="ConceptserveOverloaded"}', value: 1 }
          - { labels: '{alertname="ConceptserveSlow"}', value: 1 }
          - { labels: '{alertname="ConceptserveExplanationsFailing"}', value: 1 }
          - { labels: '{alertname="ConceptserveCacheAway"}', value: 1 }
          - { labels: '{alertname="ConceptserveResultLogFailing"}', value: 1 }
          - { labels: '{alertname="ConceptserveRestarting"}', value: 1 }
          - { labels: '{alertname="ConceptserveBundleRefused"}', value: 1 }
  - name: a service that has vanished is down
    interval: 1m
    input_series: []
    alert_rule_test:
      - alertname: ConceptserveDown
        eval_time: 5m
        exp_alerts:
          - exp_labels: { severity: page }
            exp_annotations: { summary: No replica is ready. }
  - name: drift names the concepts that moved, over all replicas
    interval: 1m
    input_series:
      - { series: 'conceptserve_explained_total{model="m", pod="a"}', values: 0+50x90 }
      - { series: 'conceptserve_explained_total{model="m", pod="b"}', values: 0+50x90 }
      - { series: 'conceptserve_concept_seen_total{model="m", category="c", concept="snow", pod="a"}', values: 0+18x90 }
      - { series: 'conceptserve_concept_seen_total{model="m", category="c", concept="grass"}', values: 0+10x90 }
      - { series: 'conceptserve_concept_seen_total{model="m", category="c", concept="kite"}', values: 0+5x90 }
      - { series: 'conceptserve_concept_reference_ratio{model="m", category="c", concept="snow"}', values: 0.02x90 }
      - { series: 'conceptserve_concept_reference_ratio{model="m", category="c", concept="grass"}', values: 0.4x90 }
      - { series: 'conceptserve_concept_reference_ratio{model="m", category="c", concept="kite"}', values: 0.01x90 }
      - { series: 'conceptserve_unexplained_ratio_sum{model="m"}', values: 0+60x90 }
      - { series: 'conceptserve_unexplained_ratio_count{model="m"}', values: 0+100x90 }
      - { series: 'conceptserve_unexplained_reference_ratio{model="m"}', values: 0.4x90 }
    alert_rule_test:
      - alertname: ConceptserveConceptUp
        eval_time: 80m
        exp_alerts:
          - exp_labels: { severity: ticket, model: m, category: c, concept: snow }
            exp_annotations: { summary: snow is up 9-fold in m. }
      - alertname: ConceptserveConceptDown
        eval_time: 80m
        exp_alerts:
          - exp_labels: { severity: ticket, model: m, category: c, concept: grass }
            exp_annotations: { summary: grass is down 4-fold in m. }
      - alertname: ConceptserveUnexplainedUp
        eval_time: 80m
        exp_alerts:
          - exp_labels: { severity: ticket, model: m }
            exp_annotations: { summary: The known concepts explain less of m's predictions than they did. }
  - name: unfamiliar images raise an alert only where they are common and enough were checked
    interval: 1m
    input_series:
      - { series: 'conceptserve_novelty_total{model="lost", result="familiar", pod="a"}', values: 0+60x90 }
      - { series: 'conceptserve_novelty_total{model="lost", result="unfamiliar", pod="b"}', values: 0+20x90 }
      - { series: 'conceptserve_novelty_total{model="lost", result="unchecked", pod="c"}', values: 0+900x90 }
      - { series: 'conceptserve_novelty_total{model="usual", result="familiar"}', values: 0+96x90 }
      - { series: 'conceptserve_novelty_total{model="usual", result="unfamiliar"}', values: 0+4x90 }
      - { series: 'conceptserve_novelty_total{model="quiet", result="unfamiliar"}', values: 0+2x90 }
      - { series: 'conceptserve_novelty_total{model="old", result="unfamiliar"}', values: 0x90 }
      - { series: 'conceptserve_novelty_total{model="old", result="unchecked"}', values: 0+100x90 }
    alert_rule_test:
      - alertname: ConceptserveUnfamiliarUp
        eval_time: 80m
        exp_alerts:
          - exp_labels: { severity: ticket, model: lost }
            exp_annotations: { summary: 25% of the images sent to lost are unfamiliar. }
