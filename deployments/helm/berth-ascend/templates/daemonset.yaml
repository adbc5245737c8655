{{- $pools := dict }}
{{- include "berth.pools" (dict "values" .Values "into" $pools) }}
{{- range $name, $_ := $pools }}
{{- $root := include "berth.hostRoot" . }}
{{- $paths := (include "berth.hostPaths" . | fromYaml).paths }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ include "berth.name" $name }}
  namespace: {{ quote $.Release.Namespace }}
  labels:
    {{- include "berth.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "berth.labels" . | nindent 6 }}
      berth-ascend/pool: {{ quote $name }}
  minReadySeconds: 10
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      # The kubelet cannot have two plugins for one resource.
      maxSurge: 0
      maxUnavailable: {{ .maxUnavailable }}
  template:
    metadata:
      labels:
        {{- include "berth.labels" . | nindent 8 }}
        berth-ascend/pool: {{ quote $name }}
      {{- $annotations := deepCopy (.podAnnotations | default dict) }}
      {{- /* Names are read at start only, while fault tables are followed. */}}
      {{- with (.files).deviceNameCustomization }}
        {{- $_ := set $annotations "berth-ascend/names-checksum" (sha256sum .) }}
      {{- end }}
      {{- with $annotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: berth-ascend
      priorityClassName: system-node-critical
      enableServiceLinks: false
      {{- if .hostNetwork }}
      hostNetwork: true
      {{- end }}
      {{- with .imagePullSecrets }}
      imagePullSecrets:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with .nodeSelector }}
      nodeSelector:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  - {key: kubernetes.io/os, operator: In, values: [linux]}
                  - {key: berth-ascend/disabled, operator: NotIn, values: ["true"]}
                  {{- if ne $name "default" }}
                  - {key: berth-ascend/pool, operator: In, values: [{{ quote $name }}]}
                  {{- else if $.Values.pools }}
                  - {key: berth-ascend/pool, operator: NotIn, values: {{ keys $.Values.pools | sortAlpha | toJson }}}
                  {{- end }}
      {{- with .tolerations }}
      tolerations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      containers:
        - name: plugin
          image: {{ printf "%s:%s" .image.repository (.image.tag | default $.Chart.AppVersion) | quote }}
          imagePullPolicy: {{ .image.pullPolicy }}
          command: [device-plugin]
          args:
            - --wait-for-npus
            - --config-dir=/etc/berth-ascend
            - --inject={{ .inject }}
            {{- with $root }}
            - --host-root={{ . }}
            {{- end }}
            {{- with .simulate }}
            - --simulate={{ . }}
            {{- end }}
            {{- if .volcano }}
            - -volcanoType=true
            {{- end }}
            {{- if .dynamicVNPU }}
            - -presetVirtualDevice=false
            {{- end }}
            {{- with .softShareDir }}
            - -shareDevCount=100
            - {{ print "-softShareDevConfigDir=" . | quote }}
            {{- end }}
            {{- with .metricsPort }}
            - --metrics-address=:{{ . }}
            {{- end }}
            {{- range .extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            # Events are about this pod. On the host's network the variable would name the node.
            - name: HOSTNAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            {{- with $root }}
            - name: BERTH_HOST_ROOT
              value: {{ . }}
            {{- end }}
            {{- with .extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          {{- with .metricsPort }}
          ports:
            - {name: metrics, containerPort: {{ . }}}
          {{- end }}
          livenessProbe:
            exec: {command: [device-plugin, probe, live]}
            periodSeconds: 30
            timeoutSeconds: 15
            failureThreshold: 4
          readinessProbe:
            exec: {command: [device-plugin, probe, ready]}
            periodSeconds: 10
            timeoutSeconds: 10
          {{- with .resources }}
          resources:
            {{- toYaml . | nindent 12 }}
          {{- end }}
          securityContext:
            readOnlyRootFilesystem: true
            {{- if $root }}
            privileged: true
            {{- else }}
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            {{- end }}
          # The default path would put a file in the host's /dev.
          terminationMessagePath: /tmp/termination-log
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: config, mountPath: /etc/berth-ascend, readOnly: true}
            - {name: run, mountPath: /run}
            - {name: tmp, mountPath: /tmp}
            # The switch library of an A3 may need to write its log.
            - {name: switch-log, mountPath: /var/log/lingqu}
            {{- range $paths }}
            - name: {{ .name }}
              mountPath: {{ quote .at }}
              {{- if .readOnly }}
              readOnly: true
              {{- end }}
              {{- if .follow }}
              mountPropagation: HostToContainer
              {{- end }}
            {{- end }}
            {{- with .extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - name: config
          configMap: {name: {{ include "berth.name" $name }}}
        - name: run
          emptyDir: {}
        - name: tmp
          emptyDir: {}
        - name: switch-log
          emptyDir: {}
        {{- range $paths }}
        - name: {{ .name }}
          hostPath: {path: {{ quote .host }}, type: {{ .type }}}
        {{- end }}
        {{- with .extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
{{- end }}
