# promtool test rules monitoring/alerts.test.yml
rule_files: [alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'hecopipe_job_steps_run_total{job_id="stalled"}', values: "0+5x10 50x30"}
      - {series: 'hecopipe_job_state{job_id="stalled", state="queued"}', values: "0x40"}
      - {series: 'hecopipe_job_steps_run_total{job_id="busy"}', values: "0+5x40"}
      - {series: 'hecopipe_job_state{job_id="busy", state="queued"}', values: "0x40"}
      - {series: 'hecopipe_job_steps_run_total{job_id="queued"}', values: "0x40"}
      - {series: 'hecopipe_job_state{job_id="queued", state="queued"}', values: "1x40"}
    alert_rule_test:
      - {alertname: HecopipeJobStalled, eval_time: 25m, exp_alerts: []}
      - alertname: HecopipeJobStalled
        eval_time: 35m
        exp_alerts:
          - exp_labels: {job_id: stalled}
            exp_annotations: {summary: Job stalled has made no step for twenty minutes.}
