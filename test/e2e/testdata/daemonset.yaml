# Our image where MindCluster's was: the narrowest of its roles, its mounts, its
# command line and a read-only root.
apiVersion: v1
kind: ServiceAccount
metadata: {name: ascend-device-plugin-sa, namespace: kube-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: pods-node-ascend-device-plugin-role}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [get, list, update, watch, patch]}
  - {apiGroups: [""], resources: [nodes], verbs: [get, patch]}
  - {apiGroups: [""], resources: [nodes/status], verbs: [get, patch, update]}
  # Its roles also have nodes/proxy, which we promise not to need.
  - {apiGroups: [""], resources: [configmaps], verbs: [get, create, update]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: pods-node-ascend-device-plugin-rolebinding}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: pods-node-ascend-device-plugin-role}
subjects: [{kind: ServiceAccount, name: ascend-device-plugin-sa, namespace: kube-system}]
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: ascend-device-plugin-daemonset, namespace: kube-system}
spec:
  selector:
    matchLabels: {name: ascend-device-plugin-ds}
  template:
    metadata:
      labels: {name: ascend-device-plugin-ds}
    spec:
      serviceAccountName: ascend-device-plugin-sa
      automountServiceAccountToken: {{not .Edge}}
      hostNetwork: {{.Edge}}
      hostPID: {{.V261}}
      priorityClassName: system-node-critical
      containers:
        - name: device-plugin-01
          image: {{.Image}}
          imagePullPolicy: Never
          command: [/bin/bash, -c, --]
          {{- if .SoC}}
          args: [/run_for_310P_1usoc.sh]
          {{- else if .V261}}
          args: ["device-plugin {{.Flags}} -logFile=/var/log/mindx-dl/devicePlugin/devicePlugin.log -logLevel=0 --enable-healthz=true --healthz-address=11251"]
          livenessProbe: {httpGet: {path: /, port: 11251}, initialDelaySeconds: 30, periodSeconds: 15, timeoutSeconds: 5}
          # MindCluster has none. It shows at once what the kubelet makes of that request.
          readinessProbe: {httpGet: {path: /, port: 11251}, periodSeconds: 2, timeoutSeconds: 5}
          {{- else}}
          args: ["device-plugin -useAscendDocker=true {{.Flags}} -logFile=/var/log/mindx-dl/devicePlugin/devicePlugin.log -logLevel=0"]
          {{- end}}
          resources:
            limits: {cpu: 500m, memory: 500Mi}
          securityContext: {privileged: true, readOnlyRootFilesystem: {{not .SoC}}}
          env:
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: HOST_IP, valueFrom: {fieldRef: {fieldPath: status.hostIP}}}
            - {name: DCMITEST_SOCKET, value: {{.DriverSocket}}}
          volumeMounts:
            - {name: plugins, mountPath: /var/lib/kubelet/device-plugins}
            {{- if not .Edge}}
            - {name: pod-resources, mountPath: /var/lib/kubelet/pod-resources}
            {{- end}}
            - {name: driver, mountPath: /usr/local/Ascend/driver, readOnly: true}
            - {name: log, mountPath: /var/log/mindx-dl/devicePlugin}
            - {name: tmp, mountPath: /tmp}
            - {name: localtime, mountPath: /etc/localtime, readOnly: true}
            {{- if .SoC}}
            - {name: slogd, mountPath: /var/slogd, readOnly: true}
            - {name: dmp, mountPath: /var/dmp_daemon, readOnly: true}
            {{- end}}
            {{- range $i, $path := .Mounts}}
            - {name: extra{{$i}}, mountPath: {{$path}}}
            {{- end}}
      volumes:
        - {name: plugins, hostPath: {path: /var/lib/kubelet/device-plugins}}
        - {name: pod-resources, hostPath: {path: /var/lib/kubelet/pod-resources}}
        - {name: driver, hostPath: {path: /usr/local/Ascend/driver}}
        - {name: log, hostPath: {path: /var/log/mindx-dl/devicePlugin, type: Directory}}
        # The lab's /tmp is the host's own.
        - {name: tmp, hostPath: {path: /var/lib/berth-tmp, type: DirectoryOrCreate}}
        - {name: localtime, hostPath: {path: /etc/localtime}}
        {{- if .SoC}}
        - {name: slogd, hostPath: {path: /var/lib/berth-daemon, type: File}}
        - {name: dmp, hostPath: {path: /var/lib/berth-daemon, type: File}}
        {{- end}}
        {{- range $i, $path := .Mounts}}
        - {name: extra{{$i}}, hostPath: {path: {{$path}}, type: DirectoryOrCreate}}
        {{- end}}
