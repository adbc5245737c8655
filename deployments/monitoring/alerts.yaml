# Prometheus alerting rules for the Ascend plugin. They name a node by the label "instance".
# The name of the job that scrapes the plugin must contain "berth-ascend".
groups:
  - name: berth-ascend
    rules:
      - alert: AscendPluginDown
        # The average also catches a plugin that answers now and then between crashes.
        expr: avg_over_time(up{job=~".*berth-ascend.*"}[5m]) < 0.5
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The plugin on {{ $labels.instance }} does not answer"
      - alert: AscendPluginRestarting
        expr: changes(process_start_time_seconds{job=~".*berth-ascend.*"}[1h]) >= 3
        labels: {severity: warning}
        annotations:
          summary: "The plugin on {{ $labels.instance }} keeps restarting"
      - alert: AscendChipUnhealthy
        expr: berth_ascend_device{state=~"unhealthy|draining", reason!~"cordoned|reset"}
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.device }} on {{ $labels.instance }} takes no new pods ({{ $labels.reason }})"
      - alert: AscendChipFlagged
        expr: berth_ascend_device{state="flagged"}
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "The scheduler is warned off {{ $labels.device }} on {{ $labels.instance }} ({{ $labels.reason }})"
      - alert: AscendFaultUnderPod
        # The codes are those of the network, which stand for ever on a server without optics.
        expr: >-
          berth_ascend_fault_start_time_seconds{holder_pod!="", level!~"NormalNPU|NotHandleFault|SubHealthFault",
          code!~"0*(81078603|81078607|110001024|110000002)"}
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.holder_namespace }}/{{ $labels.holder_pod }} holds {{ $labels.device }}, which has the fault {{ $labels.code }}"
      - alert: AscendDriverStuck
        expr: berth_ascend_driver_stuck_seconds > 150
        labels: {severity: critical}
        annotations:
          summary: "The driver on {{ $labels.instance }} does not answer"
      - alert: AscendHealthStale
        # Raise this if -listWatchPeriod is above 5 minutes.
        expr: berth_ascend_poll_age_seconds > 600
        labels: {severity: warning}
        annotations:
          summary: "The health of {{ $labels.device }} on {{ $labels.instance }} has not been read for 10 minutes"
      - alert: AscendNotRegistered
        expr: berth_registered == 0 and on (instance, job) berth_ascend_live
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The kubelet on {{ $labels.instance }} is not offered {{ $labels.resource }}"
      - alert: AscendPluginWaiting
        expr: berth_ascend_phase{phase!~"serving|idle"}
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "The plugin on {{ $labels.instance }} is still {{ $labels.phase }}"
      - alert: AscendChipsGone
        # An idle plugin is ready, so nothing else tells of a node that has lost its driver.
        expr: berth_ascend_phase{phase=~"idle|waiting-for-driver"} and on (instance) max_over_time(berth_ascend_phase{phase="serving"}[1d])
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} had chips within the last day, and now finds none"
      - alert: AscendAllocateFailing
        expr: increase(berth_call_errors_total{method="Allocate"}[15m]) > 0 and on (instance, job) berth_ascend_live
        labels: {severity: warning}
        annotations:
          summary: "A pod on {{ $labels.instance }} was refused {{ $labels.resource }}"
      - alert: AscendStateNotSaved
        expr: berth_ascend_state_file_writable == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The plugin on {{ $labels.instance }} cannot save its state, so it neither resets chips nor destroys vNPUs"
      - alert: AscendPublishingBehind
        expr: berth_ascend_outbox_depth > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The API server has not accepted the writes of {{ $labels.instance }} for 15 minutes"
      - alert: AscendResetFailed
        expr: increase(berth_ascend_resets_total{result="failed"}[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: "A reset on {{ $labels.instance }} has failed"
      - alert: AscendPluginProblem
        # The first two have alerts of their own, and the others are common on sound nodes.
        expr: berth_ascend_problems{topic!~"DriverStuck|StateNotSaved|LinkStateUnknown|NoFaultTable"}
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The plugin on {{ $labels.instance }} reports {{ $labels.topic }}"
