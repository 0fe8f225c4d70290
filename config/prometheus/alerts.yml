# These expect the scrape job to be named nbmilter.
groups:
  - name: nbmilter
    rules:
      - alert: NbmilterDown
        expr: up{job="nbmilter"} == 0 or absent(up{job="nbmilter"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "nbmilter does not answer, so Postfix is probably deferring mail."
          description: "Run `systemctl status nbmilter` and `nbmilter doctor`."

      - alert: NbmilterNotReady
        expr: nbmilter_model_ready == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "nbmilter has no model, and delivers mail unscored."
          description: "`nbmilter status` shows how many training samples are missing."

      - alert: NbmilterRefitRefused
        expr: nbmilter_lessons_waiting > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Batch validation has stopped training samples that would make the model worse."
          description: "`nbmilter status` names their submitter. Undo or accept them."

      - alert: NbmilterLearningFailing
        expr: nbmilter_learning_problems > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "A training job, such as the refit or a feedback source, is failing."
          description: "`nbmilter status` gives the cause."

      # NbmilterLearningFailing covers the jobs of the other group, `training`.
      - alert: NbmilterMaintenanceFailing
        expr: nbmilter_job_failing{group="maintenance"} == 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "nbmilter's maintenance job {{ $labels.name }} is failing."
          description: "The log has the cause: `journalctl -u nbmilter --grep 'will be retried'`."

      - alert: NbmilterUpstreamFailing
        expr: rate(nbmilter_errors_total{kind="upstream"}[5m]) > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "nbmilter can't forward mail to Postfix, and defers it."
          description: "Run `nbmilter doctor`."

      - alert: NbmilterRelayUnsafe
        expr: nbmilter_relay_unsafe == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The front proxy defers all mail, because its open-relay probe of Postfix fails."
          description: "Run `nbmilter doctor`."

      - alert: NbmilterStoreFailing
        expr: nbmilter_store_up == 0 or rate(nbmilter_errors_total{kind="storage"}[5m]) > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "The database or the disk is failing, and mail to be quarantined is deferred."
          description: "Check the free space and the database's locks, and run `nbmilter doctor`."

      - alert: NbmilterFaults
        expr: increase(nbmilter_errors_total{kind=~"scoring|internal|worker"}[1h]) > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "nbmilter had an internal error, or one of its processes crashed or hung."
          description: "The log has the details."

      - alert: NbmilterQuarantineFilling
        expr: nbmilter_quarantine_bytes / nbmilter_quarantine_limit_bytes > 0.8
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The quarantine is over 80% full. When it is full, spam is delivered flagged."
          description: "Turn digests on, set `quarantine.max_age`, or raise `quarantine.max_size`."

      - alert: NbmilterCorrectionsRising
        expr: >-
          increase(nbmilter_corrections_total[1d]) > 10 and
          increase(nbmilter_corrections_total[1d]) > 3 * increase(nbmilter_corrections_total[7d] offset 1d) / 7
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "Users correct the filter over three times as often as last week."
          description: "Look at the console's Lessons page, and run `nbmilter evaluate`."

      - alert: NbmilterCertificateExpiring
        expr: nbmilter_certificate_expiry_timestamp_seconds - time() < 14 * 86400
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "The STARTTLS certificate expires within 14 days."
          description: "Renew it. nbmilter loads the new file automatically."

      - alert: NbmilterReloadFailed
        expr: nbmilter_reload_failed == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The settings file is invalid, so the next restart would fail."
          description: "`nbmilter check` names the line."

      - alert: NbmilterDnsFailing
        expr: >
          sum by (job, instance) (increase(nbmilter_dns_queries_total{result="failure"}[30m]))
          > 5 + sum by (job, instance) (increase(nbmilter_dns_queries_total{result!="failure"}[30m]))
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Most DNS queries fail, so senders are not authenticated."
          description: "Mail still flows. `nbmilter doctor` tests the resolver."

      - alert: NbmilterDnsListIgnored
        expr: increase(nbmilter_dns_list_results_total{result=~"refused|invalid_answer|self_test_failed"}[30m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "A DNS list refuses queries or fails its test entries, and is ignored."
          description: "`nbmilter doctor` names the list."
