apiVersion: apps/v1
kind: DaemonSet
metadata: {name: skeleton, namespace: kube-system}
spec:
  selector:
    matchLabels: {name: skeleton}
  template:
    metadata:
      labels: {name: skeleton}
    spec:
      containers:
        - name: plugin
          image: localhost/berth-skeleton:e2e
          securityContext: {readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: plugins, mountPath: /var/lib/kubelet/device-plugins}
            - {name: devices, mountPath: /dev/accel, readOnly: true}
      volumes:
        - {name: plugins, hostPath: {path: /var/lib/kubelet/device-plugins}}
        - {name: devices, hostPath: {path: /dev/accel}}
