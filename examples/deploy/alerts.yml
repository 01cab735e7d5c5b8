# Prometheus alert rules. Scrape /metrics with the admin key as the bearer token, under the job name "rookery".
groups:
  - name: rookery
    rules:
      - alert: RookeryDown
        expr: up{job="rookery"} == 0
        for: 2m
        annotations:
          summary: The router does not answer.
      - alert: RookeryCannotStore
        expr: increase(rookery_refused_ingests_total{reason="unavailable"}[5m]) > 0
        for: 2m
        annotations:
          summary: Sources are being told to try again. /readyz names the cause.
      - alert: RookeryRefusesEvents
        expr: increase(rookery_refused_ingests_total{reason="invalid"}[15m]) > 0
        annotations:
          summary: A source sends events that do not fit the catalog. `rookery events refused` shows them.
      - alert: RookeryGivesUpEvents
        expr: sum(increase(rookery_deliveries_total{outcome=~"given_up|expired|stale"}[1h])) > 0
        annotations:
          summary: Events were given up. They can be redelivered while they are within retention.
      - alert: RookeryFoundDamage
        expr: increase(rookery_damaged_events_total[1h]) > 0
        annotations:
          summary: Stored events failed their checksums. The log names the file; check the disk.
      - alert: RookeryBacklogIsOld
        expr: rookery_backlog_age_seconds > 3600
        annotations:
          summary: A callback has been failing for an hour.
      - alert: RookerySourceIsFailing
        expr: rookery_source_failures > 0 and rookery_source_next_look_seconds
        for: 30m
        annotations:
          summary: Looking at a source has failed for half an hour. `rookery sources` shows why.
      - alert: RookeryIsSlow
        expr: histogram_quantile(0.9, sum by (le) (rate(rookery_delivery_latency_seconds_bucket[10m]))) > 10
        for: 15m
        annotations:
          summary: One delivery in ten takes more than ten seconds.
      - alert: RookeryActorPanicked
        expr: increase(rookery_actor_restarts_total[1h]) > 0
        annotations:
          summary: An actor was rebuilt after a panic. The log has the message; please report it.
