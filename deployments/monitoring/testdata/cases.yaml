# Each alert is silent at one time and fires at another, beside series that must not set it off.
rule_files: [../alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{instance="dead", job="berth-ascend"}', values: '0x20'}
      - {series: 'up{instance="looping", job="kube-system/berth-ascend"}', values: '0 0 0 1 0 0 0 1 0 0 0 1 0 0 0 1'}
      - {series: 'up{instance="upgraded", job="berth-ascend"}', values: '1x8 0 0 1x10'}
      - {series: 'up{instance="dead", job="other"}', values: '0x20'}
    alert_rule_test:
      - {alertname: AscendPluginDown, eval_time: 4m}
      - alertname: AscendPluginDown
        eval_time: 11m
        exp_alerts:
          - exp_labels: {instance: dead, job: berth-ascend, severity: critical}
            exp_annotations: {summary: "The plugin on dead does not answer"}
          - exp_labels: {instance: looping, job: kube-system/berth-ascend, severity: critical}
            exp_annotations: {summary: "The plugin on looping does not answer"}
  - interval: 10m
    input_series:
      - {series: 'process_start_time_seconds{instance="a", job="berth-ascend"}', values: '0+600x4'}
      - {series: 'process_start_time_seconds{instance="b", job="berth-ascend"}', values: '0 600x3'}
      - {series: 'process_start_time_seconds{instance="a", job="other"}', values: '0+600x4'}
    alert_rule_test:
      - {alertname: AscendPluginRestarting, eval_time: 21m}
      - alertname: AscendPluginRestarting
        eval_time: 31m
        exp_alerts:
          - exp_labels: {instance: a, job: berth-ascend, severity: warning}
            exp_annotations: {summary: "The plugin on a keeps restarting"}
  - interval: 1m
    input_series:
      - {series: 'berth_ascend_device{instance="a", device="c0", state="unhealthy", reason="fault"}', values: '1x10'}
      - {series: 'berth_ascend_device{instance="a", device="c1", state="unhealthy", reason="cordoned"}', values: '1x10'}
      - {series: 'berth_ascend_device{instance="a", device="c2", state="in-use"}', values: '1x10'}
    alert_rule_test:
      - {alertname: AscendChipUnhealthy, eval_time: 4m}
      - alertname: AscendChipUnhealthy
        eval_time: 6m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning, device: c0, state: unhealthy, reason: fault}
            exp_annotations: {summary: "c0 on a takes no new pods (fault)"}
  - interval: 1m
    input_series:
      - {series: 'berth_ascend_device{instance="a", device="c0", state="flagged", reason="stowed"}', values: '1x40'}
      - {series: 'berth_ascend_device{instance="a", device="c1", state="free"}', values: '1x40'}
    alert_rule_test:
      - {alertname: AscendChipFlagged, eval_time: 29m}
      - alertname: AscendChipFlagged
        eval_time: 31m
        exp_alerts:
          - exp_labels: {instance: a, severity: info, device: c0, state: flagged, reason: stowed}
            exp_annotations: {summary: "The scheduler is warned off c0 on a (stowed)"}
  - interval: 1m
    input_series:
      - {series: 'berth_ascend_fault_start_time_seconds{instance="a", device="c0", code="A1", level="SeparateNPU", holder_namespace="ml", holder_pod="job"}', values: '_ _ 120'}
      - {series: 'berth_ascend_fault_start_time_seconds{instance="a", device="c0", code="A2", level="NotHandleFault", holder_namespace="ml", holder_pod="job"}', values: '1x2'}
      - {series: 'berth_ascend_fault_start_time_seconds{instance="a", device="c0", code="81078603", level="PreSeparateNPU", holder_namespace="ml", holder_pod="job"}', values: '1x2'}
      - {series: 'berth_ascend_fault_start_time_seconds{instance="a", device="c0", code="0110001024", level="PreSeparateNPU", holder_namespace="ml", holder_pod="job"}', values: '1x2'}
      - {series: 'berth_ascend_fault_start_time_seconds{instance="a", device="c1", code="A1", level="SeparateNPU"}', values: '1x2'}
    alert_rule_test:
      - {alertname: AscendFaultUnderPod, eval_time: 1m}
      - alertname: AscendFaultUnderPod
        eval_time: 2m
        exp_alerts:
          - exp_labels: {instance: a, severity: critical, device: c0, code: A1, level: SeparateNPU, holder_namespace: ml, holder_pod: job}
            exp_annotations: {summary: "ml/job holds c0, which has the fault A1"}
  - interval: 1m
    input_series:
      - {series: 'berth_ascend_driver_stuck_seconds{instance="a"}', values: '0+60x4'}
    alert_rule_test:
      - {alertname: AscendDriverStuck, eval_time: 2m}
      - alertname: AscendDriverStuck
        eval_time: 3m
        exp_alerts:
          - exp_labels: {instance: a, severity: critical}
            exp_annotations: {summary: "The driver on a does not answer"}
  - interval: 1m
    input_series:
      - {series: 'berth_ascend_poll_age_seconds{instance="a", device="c0"}', values: '0+60x12'}
      - {series: 'berth_ascend_poll_age_seconds{instance="a", device="c1"}', values: '4x12'}
    alert_rule_test:
      - {alertname: AscendHealthStale, eval_time: 10m}
      - alertname: AscendHealthStale
        eval_time: 11m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning, device: c0}
            exp_annotations: {summary: "The health of c0 on a has not been read for 10 minutes"}
  - interval: 1m
    input_series:
      - {series: 'berth_registered{instance="a", resource="example.com/npu"}', values: '0x10'}
      - {series: 'berth_registered{instance="a", job="other", resource="example.com/fpga"}', values: '0x10'}
      - {series: 'berth_ascend_live{instance="a"}', values: '1x10'}
      - {series: 'berth_ascend_live{instance="b"}', values: '1x10'}
      - {series: 'berth_registered{instance="b", resource="huawei.com/Ascend910"}', values: '1 0 0 1x7'}
    alert_rule_test:
      - {alertname: AscendNotRegistered, eval_time: 4m}
      - alertname: AscendNotRegistered
        eval_time: 6m
        exp_alerts:
          - exp_labels: {instance: a, severity: critical, resource: example.com/npu}
            exp_annotations: {summary: "The kubelet on a is not offered example.com/npu"}
  - interval: 1m
    input_series:
      - {series: 'berth_ascend_phase{instance="a", phase="waiting-for-plugin"}', values: '1x40'}
      - {series: 'berth_ascend_phase{instance="b", phase="idle"}', values: '1x40'}
    alert_rule_test:
      - {alertname: AscendPluginWaiting, eval_time: 29m}
      - alertname: AscendPluginWaiting
        eval_time: 31m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning, phase: waiting-for-plugin}
            exp_annotations: {summary: "The plugin on a is still waiting-for-plugin"}
  - interval: 1m
    input_series:
      - {series: 'berth_ascend_phase{instance="a", phase="serving"}', values: '1 1 stale'}
      - {series: 'berth_ascend_phase{instance="a", phase="idle"}', values: '_ _ 1x30'}
      - {series: 'berth_ascend_phase{instance="b", phase="idle"}', values: '1x30'}
      - {series: 'berth_ascend_phase{instance="c", phase="serving"}', values: '1 1 stale'}
      - {series: 'berth_ascend_phase{instance="c", phase="waiting-for-driver"}', values: '_ _ 1x30'}
    alert_rule_test:
      - {alertname: AscendChipsGone, eval_time: 16m}
      - alertname: AscendChipsGone
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: a, severity: critical, phase: idle}
            exp_annotations: {summary: "a had chips within the last day, and now finds none"}
          - exp_labels: {instance: c, severity: critical, phase: waiting-for-driver}
            exp_annotations: {summary: "c had chips within the last day, and now finds none"}
  - interval: 1m
    input_series:
      - {series: 'berth_call_errors_total{instance="a", method="Allocate", resource="example.com/npu"}', values: '0 0 0 1'}
      - {series: 'berth_call_errors_total{instance="a", job="other", method="Allocate", resource="example.com/fpga"}', values: '0+1x3'}
      - {series: 'berth_ascend_live{instance="a"}', values: '1x3'}
      - {series: 'berth_call_errors_total{instance="a", method="Prefer", resource="huawei.com/Ascend910"}', values: '0+1x3'}
    alert_rule_test:
      - {alertname: AscendAllocateFailing, eval_time: 2m}
      - alertname: AscendAllocateFailing
        eval_time: 3m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning, method: Allocate, resource: example.com/npu}
            exp_annotations: {summary: "A pod on a was refused example.com/npu"}
  - interval: 1m
    input_series:
      - {series: 'berth_ascend_state_file_writable{instance="a"}', values: '1 0x5'}
    alert_rule_test:
      - {alertname: AscendStateNotSaved, eval_time: 2m}
      - alertname: AscendStateNotSaved
        eval_time: 4m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations: {summary: "The plugin on a cannot save its state, so it neither resets chips nor destroys vNPUs"}
  - interval: 1m
    input_series:
      - {series: 'berth_ascend_outbox_depth{instance="a"}', values: '2x20'}
      - {series: 'berth_ascend_outbox_depth{instance="b"}', values: '1x5 0 1x15'}
    alert_rule_test:
      - {alertname: AscendPublishingBehind, eval_time: 14m}
      - alertname: AscendPublishingBehind
        eval_time: 16m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations: {summary: "The API server has not accepted the writes of a for 15 minutes"}
  - interval: 1m
    input_series:
      - {series: 'berth_ascend_resets_total{instance="a", result="failed"}', values: '0 0 0 1'}
      - {series: 'berth_ascend_resets_total{instance="a", result="cured"}', values: '0+1x3'}
    alert_rule_test:
      - {alertname: AscendResetFailed, eval_time: 2m}
      - alertname: AscendResetFailed
        eval_time: 3m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning, result: failed}
            exp_annotations: {summary: "A reset on a has failed"}
  - interval: 1m
    input_series:
      - {series: 'berth_ascend_problems{instance="a", topic="StateNotLoaded"}', values: '1x20'}
      - {series: 'berth_ascend_problems{instance="a", topic="NoFaultTable"}', values: '1x20'}
    alert_rule_test:
      - {alertname: AscendPluginProblem, eval_time: 14m}
      - alertname: AscendPluginProblem
        eval_time: 16m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning, topic: StateNotLoaded}
            exp_annotations: {summary: "The plugin on a reports StateNotLoaded"}
