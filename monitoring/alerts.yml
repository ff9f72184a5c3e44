# For a Prometheus that scrapes the scheduler's --metrics-listen as the job "hecopipe".
groups:
  - name: hecopipe
    rules:
      - alert: HecopipeSchedulerDown
        expr: up{job="hecopipe"} == 0
        for: 2m
        annotations:
          summary: The scheduler does not answer. Its jobs go on when it is back.

      - alert: HecopipeJobFailed
        # The scheduler keeps a failed job until it is deleted, so the alert ends by itself.
        expr: |
          hecopipe_job_state{state="failed"} == 1
          unless ignoring (state) time() - hecopipe_job_end_timestamp_seconds > 3600
        annotations:
          summary: Job {{ $labels.job_id }} has failed. `hecopipe jobs` says why.

      - alert: HecopipeJobStalled
        # Queueing, loading, evaluating and exporting take as long as they take.
        expr: |
          increase(hecopipe_job_steps_run_total[5m]) == 0
          and ignoring (state) hecopipe_job_state{state=~"training|waiting"} == 1
        for: 15m
        annotations:
          summary: Job {{ $labels.job_id }} has made no step for twenty minutes.

      - alert: HecopipeJobKeepsRecovering
        expr: increase(hecopipe_job_recoveries_total[30m]) > 4
        annotations:
          summary: Job {{ $labels.job_id }} keeps losing nodes or links.

      - alert: HecopipeWorkAtRisk
        expr: hecopipe_job_work_at_risk_seconds{failure="loss"} > 1800
        annotations:
          summary: A lost node would cost job {{ $labels.job_id }} over half an hour.

      - alert: HecopipeNodeLost
        expr: hecopipe_node_state{state=~"lost|stuck"} == 1
        for: 2m
        annotations:
          summary: Node {{ $labels.node }} is {{ $labels.state }}.

      - alert: HecopipeLinkLossy
        expr: avg_over_time(hecopipe_link_loss_ratio[5m]) > 0.2
        for: 5m
        annotations:
          summary: The link from {{ $labels.sender }} to {{ $labels.peer }} loses over a fifth of its packets.
