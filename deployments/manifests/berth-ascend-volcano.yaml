# Made from the Helm chart by deployments/render.sh. Set the image before applying it.
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: berth-ascend
  namespace: "kube-system"
  labels:
    app.kubernetes.io/name: berth-ascend
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: berth-ascend
  namespace: "kube-system"
  labels:
    app.kubernetes.io/name: berth-ascend
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: berth-ascend
  labels:
    app.kubernetes.io/name: berth-ascend
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list, watch, patch]}
  - {apiGroups: [""], resources: [nodes], verbs: [get, list, watch]}
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: berth-ascend
  labels:
    app.kubernetes.io/name: berth-ascend
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: berth-ascend}
subjects:
  - {kind: ServiceAccount, name: berth-ascend, namespace: "kube-system"}
---
# MindCluster's other components look in kube-system, wherever the plugin runs.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: berth-ascend
  namespace: kube-system
  labels:
    app.kubernetes.io/name: berth-ascend
rules:
  - {apiGroups: [""], resources: [configmaps], verbs: [get, list, watch, create, update]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: berth-ascend
  namespace: kube-system
  labels:
    app.kubernetes.io/name: berth-ascend
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: berth-ascend}
subjects:
  - {kind: ServiceAccount, name: berth-ascend, namespace: "kube-system"}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: berth-ascend
  namespace: "kube-system"
  labels:
    app.kubernetes.io/name: berth-ascend
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: berth-ascend
      berth-ascend/pool: "default"
  minReadySeconds: 10
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      # The kubelet cannot have two plugins for one resource.
      maxSurge: 0
      maxUnavailable: 1
  template:
    metadata:
      labels:
        app.kubernetes.io/name: berth-ascend
        berth-ascend/pool: "default"
    spec:
      serviceAccountName: berth-ascend
      priorityClassName: system-node-critical
      enableServiceLinks: false
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  - {key: kubernetes.io/os, operator: In, values: [linux]}
                  - {key: berth-ascend/disabled, operator: NotIn, values: ["true"]}
      tolerations:
        - operator: Exists
      containers:
        - name: plugin
          image: "localhost/berth-ascend:v0.1.0"
          imagePullPolicy: IfNotPresent
          command: [device-plugin]
          args:
            - --wait-for-npus
            - --config-dir=/etc/berth-ascend
            - --inject=auto
            - --host-root=/host
            - -volcanoType=true
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            # Events are about this pod. On the host's network the variable would name the node.
            - name: HOSTNAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: BERTH_HOST_ROOT
              value: /host
          livenessProbe:
            exec: {command: [device-plugin, probe, live]}
            periodSeconds: 30
            timeoutSeconds: 15
            failureThreshold: 4
          readinessProbe:
            exec: {command: [device-plugin, probe, ready]}
            periodSeconds: 10
            timeoutSeconds: 10
          resources:
            limits:
              memory: 500Mi
            requests:
              cpu: 50m
              memory: 64Mi
          securityContext:
            readOnlyRootFilesystem: true
            privileged: true
          # The default path would put a file in the host's /dev.
          terminationMessagePath: /tmp/termination-log
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: config, mountPath: /etc/berth-ascend, readOnly: true}
            - {name: run, mountPath: /run}
            - {name: tmp, mountPath: /tmp}
            # The switch library of an A3 may need to write its log.
            - {name: switch-log, mountPath: /var/log/lingqu}
            - name: device-plugins
              mountPath: "/var/lib/kubelet/device-plugins"
            - name: pod-resources
              mountPath: "/var/lib/kubelet/pod-resources"
              readOnly: true
            - name: host
              mountPath: "/host"
              readOnly: true
              mountPropagation: HostToContainer
            - name: dev
              mountPath: "/dev"
            - name: ascend
              mountPath: "/usr/local/Ascend"
              readOnly: true
      volumes:
        - name: config
          configMap: {name: berth-ascend}
        - name: run
          emptyDir: {}
        - name: tmp
          emptyDir: {}
        - name: switch-log
          emptyDir: {}
        - name: device-plugins
          hostPath: {path: "/var/lib/kubelet/device-plugins", type: Directory}
        - name: pod-resources
          hostPath: {path: "/var/lib/kubelet/pod-resources", type: Directory}
        - name: host
          hostPath: {path: "/", type: Directory}
        - name: dev
          hostPath: {path: "/dev", type: Directory}
        - name: ascend
          hostPath: {path: "/usr/local/Ascend", type: DirectoryOrCreate}
