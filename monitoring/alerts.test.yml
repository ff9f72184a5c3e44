# promtool test rules monitoring/alerts.test.yml
rule_files: [alerts.yml]
tests:
  - name: only a job that should be making steps is stalled
    interval: 1m
    input_series:
      - {series: 'hecopipe_job_steps_run_total{job_id="stalled"}', values: "0+5x10 50x50"}
      - {series: 'hecopipe_job_state{job_id="stalled", state="training"}', values: "1x20 0x39"}
      - {series: 'hecopipe_job_state{job_id="stalled", state="waiting"}', values: "0x20 1x39"}
      - {series: 'hecopipe_job_steps_run_total{job_id="busy"}', values: "0+5x60"}
      - {series: 'hecopipe_job_state{job_id="busy", state="training"}', values: "1x60"}
      - {series: 'hecopipe_job_state{job_id="busy", state="queued"}', values: "0x60"}
      # It leaves the queue, and then loads its model for a quarter of an hour.
      - {series: 'hecopipe_job_steps_run_total{job_id="late"}', values: "0x35 5+5x24"}
      - {series: 'hecopipe_job_state{job_id="late", state="queued"}', values: "1x20 0x39"}
      - {series: 'hecopipe_job_state{job_id="late", state="training"}', values: "0x35 1x24"}
      # It exports for a quarter of an hour, and is then done.
      - {series: 'hecopipe_job_steps_run_total{job_id="done"}', values: "0+5x10 50x16 stale"}
      - {series: 'hecopipe_job_state{job_id="done", state="training"}', values: "1x10 0x49"}
      - {series: 'hecopipe_job_state{job_id="done", state="queued"}', values: "0x60"}
    alert_rule_test:
      - {alertname: HecopipeJobStalled, eval_time: 25m, exp_alerts: []}
      - alertname: HecopipeJobStalled
        eval_time: 33m
        exp_alerts:
          - exp_labels: {job_id: stalled}
            exp_annotations: {summary: Job stalled has made no step for twenty minutes.}

  - name: a failed job is kept until it is deleted, and alerts for an hour
    interval: 1m
    input_series:
      - {series: 'hecopipe_job_state{job_id="a", state="failed"}', values: "0x9 1x120"}
      - {series: 'hecopipe_job_end_timestamp_seconds{job_id="a"}', values: "_x10 600x120"}
    alert_rule_test:
      - {alertname: HecopipeJobFailed, eval_time: 5m, exp_alerts: []}
      - alertname: HecopipeJobFailed
        eval_time: 11m
        exp_alerts:
          - exp_labels: {job_id: a, state: failed}
            exp_annotations: {summary: "Job a has failed. `hecopipe jobs` says why."}
      - {alertname: HecopipeJobFailed, eval_time: 90m, exp_alerts: []}
