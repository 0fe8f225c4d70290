# Each alert is quiet at one time and firing at a later one: promtool test rules alerts.test.yml
rule_files: [alerts.yml]
evaluation_interval: 1m
tests:
  - name: Down
    interval: 1m
    input_series:
      - {series: 'up{job="nbmilter"}', values: 1x10 0x20}
    promql_expr_test:
      - expr: &Down9m 'count(ALERTS{alertname="NbmilterDown", alertstate="firing"})'
        eval_time: 9m
        exp_samples: []
      - {expr: *Down9m, eval_time: 15m, exp_samples: [{value: 1}]}

  - name: NotReady
    interval: 1m
    input_series:
      - {series: 'nbmilter_model_ready', values: 1x10 0x30}
    promql_expr_test:
      - expr: &NotReady20m 'count(ALERTS{alertname="NbmilterNotReady", alertstate="firing"})'
        eval_time: 20m
        exp_samples: []
      - {expr: *NotReady20m, eval_time: 30m, exp_samples: [{value: 1}]}

  - name: RefitRefused
    interval: 1m
    input_series:
      - {series: 'nbmilter_lessons_waiting', values: 0x10 400x30}
    promql_expr_test:
      - expr: &RefitRefused15m 'count(ALERTS{alertname="NbmilterRefitRefused", alertstate="firing"})'
        eval_time: 15m
        exp_samples: []
      - {expr: *RefitRefused15m, eval_time: 25m, exp_samples: [{value: 1}]}

  - name: LearningFailing
    interval: 1m
    input_series:
      - {series: 'nbmilter_learning_problems', values: 0x10 1x30}
    promql_expr_test:
      - expr: &LearningFailing20m 'count(ALERTS{alertname="NbmilterLearningFailing", alertstate="firing"})'
        eval_time: 20m
        exp_samples: []
      - {expr: *LearningFailing20m, eval_time: 30m, exp_samples: [{value: 1}]}

  - name: MaintenanceFailing
    interval: 1m
    input_series:
      - {series: 'nbmilter_job_failing{group="maintenance", name="expiry"}', values: 0x10 1x50}
      - {series: 'nbmilter_job_failing{group="training", name="refit"}', values: 1x60}
    promql_expr_test:
      - expr: &MaintenanceFailing35m 'count(ALERTS{alertname="NbmilterMaintenanceFailing", alertstate="firing"})'
        eval_time: 35m
        exp_samples: []
      - {expr: *MaintenanceFailing35m, eval_time: 45m, exp_samples: [{value: 1}]}

  - name: UpstreamFailing
    interval: 1m
    input_series:
      - {series: 'nbmilter_errors_total{kind="upstream"}', values: 0x5 1x20 1+1x30}
    promql_expr_test:
      - expr: &UpstreamFailing20m 'count(ALERTS{alertname="NbmilterUpstreamFailing", alertstate="firing"})'
        eval_time: 20m
        exp_samples: []
      - {expr: *UpstreamFailing20m, eval_time: 45m, exp_samples: [{value: 1}]}

  - name: RelayUnsafe
    interval: 1m
    input_series:
      - {series: 'nbmilter_relay_unsafe', values: 0x10 1x10}
    promql_expr_test:
      - expr: &RelayUnsafe9m 'count(ALERTS{alertname="NbmilterRelayUnsafe", alertstate="firing"})'
        eval_time: 9m
        exp_samples: []
      - {expr: *RelayUnsafe9m, eval_time: 15m, exp_samples: [{value: 1}]}

  - name: StoreFailing
    interval: 1m
    input_series:
      - {series: 'nbmilter_store_up', values: 1x10 0x30}
    promql_expr_test:
      - expr: &StoreFailing15m 'count(ALERTS{alertname="NbmilterStoreFailing", alertstate="firing"})'
        eval_time: 15m
        exp_samples: []
      - {expr: *StoreFailing15m, eval_time: 25m, exp_samples: [{value: 1}]}

  - name: StoreFailing
    interval: 1m
    input_series:
      - {series: 'nbmilter_errors_total{kind="storage"}', values: 0x10 0+2x30}
    promql_expr_test:
      - expr: &StoreFailing15m 'count(ALERTS{alertname="NbmilterStoreFailing", alertstate="firing"})'
        eval_time: 15m
        exp_samples: []
      - {expr: *StoreFailing15m, eval_time: 30m, exp_samples: [{value: 1}]}

  - name: Faults
    interval: 1m
    input_series:
      - {series: 'nbmilter_errors_total{kind="worker"}', values: 0x10 1x10}
      - {series: 'nbmilter_errors_total{kind="protocol"}', values: 0+1x20}
    promql_expr_test:
      - expr: &Faults9m 'count(ALERTS{alertname="NbmilterFaults", alertstate="firing"})'
        eval_time: 9m
        exp_samples: []
      - {expr: *Faults9m, eval_time: 15m, exp_samples: [{value: 1}]}

  - name: QuarantineFilling
    interval: 1m
    input_series:
      - {series: 'nbmilter_quarantine_bytes', values: 70x30 90x30}
      - {series: 'nbmilter_quarantine_limit_bytes', values: 100x61}
    promql_expr_test:
      - expr: &QuarantineFilling30m 'count(ALERTS{alertname="NbmilterQuarantineFilling", alertstate="firing"})'
        eval_time: 30m
        exp_samples: []
      - {expr: *QuarantineFilling30m, eval_time: 50m, exp_samples: [{value: 1}]}

  - name: CorrectionsRising
    interval: 10m
    input_series:
      - {series: 'nbmilter_corrections_total{label="ham"}', values: 0+0.1x1296 130+2x144}
    promql_expr_test:
      - expr: &CorrectionsRising9d 'count(ALERTS{alertname="NbmilterCorrectionsRising", alertstate="firing"})'
        eval_time: 9d
        exp_samples: []
      - {expr: *CorrectionsRising9d, eval_time: 9d12h, exp_samples: [{value: 1}]}

  - name: CertificateExpiring
    interval: 1m
    input_series:
      - {series: 'nbmilter_certificate_expiry_timestamp_seconds', values: 1216800x300}
    promql_expr_test:
      - expr: &CertificateExpiring90m 'count(ALERTS{alertname="NbmilterCertificateExpiring", alertstate="firing"})'
        eval_time: 90m
        exp_samples: []
      - {expr: *CertificateExpiring90m, eval_time: 4h, exp_samples: [{value: 1}]}

  - name: ReloadFailed
    interval: 1m
    input_series:
      - {series: 'nbmilter_reload_failed', values: 0x10 1x10}
    promql_expr_test:
      - expr: &ReloadFailed12m 'count(ALERTS{alertname="NbmilterReloadFailed", alertstate="firing"})'
        eval_time: 12m
        exp_samples: []
      - {expr: *ReloadFailed12m, eval_time: 18m, exp_samples: [{value: 1}]}

  - name: DnsFailing
    interval: 1m
    input_series:
      - {series: 'nbmilter_dns_queries_total{result="ok"}', values: 0+10x60 600x60}
      - {series: 'nbmilter_dns_queries_total{result="failure"}', values: 0+1x60 60+10x60}
    promql_expr_test:
      - expr: &DnsFailing1h 'count(ALERTS{alertname="NbmilterDnsFailing", alertstate="firing"})'
        eval_time: 1h
        exp_samples: []
      - {expr: *DnsFailing1h, eval_time: 100m, exp_samples: [{value: 1}]}

  - name: DnsListIgnored
    interval: 1m
    input_series:
      - {series: 'nbmilter_dns_list_results_total{result="block"}', values: 0+1x60}
      - {series: 'nbmilter_dns_list_results_total{result="refused"}', values: 0x30 1+1x30}
    promql_expr_test:
      - expr: &DnsListIgnored30m 'count(ALERTS{alertname="NbmilterDnsListIgnored", alertstate="firing"})'
        eval_time: 30m
        exp_samples: []
      - {expr: *DnsListIgnored30m, eval_time: 50m, exp_samples: [{value: 1}]}
