groups:
  - name: conceptserve
    rules:
      - alert: ConceptserveDown
        expr: (sum(conceptserve_ready) or vector(0)) == 0
        for: 2m
        labels: { severity: page }
        annotations:
          summary: No replica is ready.
      - alert: ConceptserveFailing
        expr: >-
          sum(rate(conceptserve_requests_total{code=~"internal|invalid_model|unavailable|deadline_exceeded"}[5m]))
          / sum(rate(conceptserve_requests_total[5m])) > 0.02
        for: 5m
        labels: { severity: page }
        annotations:
          summary: Over 2% of requests fail through no fault of the caller.
      - alert: ConceptserveOverloaded
        expr: >-
          sum(rate(conceptserve_requests_total{code="overloaded"}[5m]))
          / sum(rate(conceptserve_requests_total[5m])) > 0.05
        for: 5m
        labels: { severity: page }
        annotations:
          summary: Over 5% of requests are refused for load. Add replicas.
      - alert: ConceptserveSlow
        expr: histogram_quantile(0.99, sum by (le) (rate(conceptserve_request_seconds_bucket[5m]))) > 2.5
        for: 10m
        labels: { severity: ticket }
        annotations:
          summary: The 99th percentile is over 2.5 s.
      - alert: ConceptserveExplanationsFailing
        expr: sum(rate(conceptserve_images_total{code="explanation_failed"}[5m])) > 0
        for: 5m
        labels: { severity: ticket }
        annotations:
          summary: Predictions are going out without their explanations. See the log.
      - alert: ConceptserveCacheAway
        expr: sum(rate(conceptserve_cache_errors_total[5m])) > 0
        for: 10m
        labels: { severity: ticket }
        annotations:
          summary: Redis is away or full, so every request runs the model.
      - alert: ConceptserveResultLogFailing
        expr: >-
          sum(rate(conceptserve_result_log_errors_total[5m]))
          + sum(rate(conceptserve_result_log_dropped_total[5m])) > 0
        for: 1m
        labels: { severity: ticket }
        annotations:
          summary: Results are not reaching the result log. Check that its disk has room.
      - alert: ConceptserveRestarting
        expr: sum(increase(conceptserve_backend_restarts_total[30m])) > 2
        labels: { severity: ticket }
        annotations:
          summary: TorchServe keeps dying. Check the memory limit.
      - alert: ConceptserveBundleRefused
        expr: sum(increase(conceptserve_bundle_reloads_total{result="failed"}[30m])) > 0
        labels: { severity: ticket }
        annotations:
          summary: A replacement bundle could not be loaded, and the old one is still served.
  - name: conceptserve-drift
    rules:
      # A bundle flags 2% of its own familiar photos. Bundles without any count as "unchecked".
      - alert: ConceptserveUnfamiliarUp
        expr: >-
          sum by (model) (increase(conceptserve_novelty_total{result="unfamiliar"}[1h]))
          / (sum by (model) (increase(conceptserve_novelty_total{result!="unchecked"}[1h])) >= 200)
          >= 0.12
        for: 15m
        labels: { severity: ticket }
        annotations:
          summary: '{{ humanizePercentage $value }} of the images sent to {{ $labels.model }} are unfamiliar.'
      # Each concept's share of the last hour's images, once there are enough to judge by. A count of
      # zero is raised to a half, so that the share can be a divisor.
      - record: model:conceptserve_explained:increase1h
        expr: sum by (model) (increase(conceptserve_explained_total[1h])) >= 200
      - record: concept:conceptserve_seen:ratio1h
        expr: >-
          clamp_min(sum by (model, category, concept) (increase(conceptserve_concept_seen_total[1h])), 0.5)
          / on (model) group_left model:conceptserve_explained:increase1h
      - record: concept:conceptserve_reference:ratio
        expr: avg by (model, category, concept) (conceptserve_concept_reference_ratio)
      - alert: ConceptserveConceptUp
        expr: >-
          concept:conceptserve_seen:ratio1h / concept:conceptserve_reference:ratio >= 3
          and concept:conceptserve_seen:ratio1h - concept:conceptserve_reference:ratio >= 0.1
        for: 15m
        labels: { severity: ticket }
        annotations:
          summary: '{{ $labels.concept }} is up {{ printf "%.0f" $value }}-fold in {{ $labels.model }}.'
      - alert: ConceptserveConceptDown
        expr: >-
          concept:conceptserve_reference:ratio / concept:conceptserve_seen:ratio1h >= 3
          and concept:conceptserve_reference:ratio - concept:conceptserve_seen:ratio1h >= 0.1
        for: 15m
        labels: { severity: ticket }
        annotations:
          summary: '{{ $labels.concept }} is down {{ printf "%.0f" $value }}-fold in {{ $labels.model }}.'
      - alert: ConceptserveUnexplainedUp
        expr: >-
          sum by (model) (increase(conceptserve_unexplained_ratio_sum[1h]))
          / (sum by (model) (increase(conceptserve_unexplained_ratio_count[1h])) >= 200)
          - avg by (model) (conceptserve_unexplained_reference_ratio) >= 0.15
        for: 15m
        labels: { severity: ticket }
        annotations:
          summary: The known concepts explain less of {{ $labels.model }}'s predictions than they did.
