image:
  # No image is published. Build one, and name it here.
  repository: localhost/berth-ascend
  # Empty means the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# Serve fake NPUs of this profile, such as 910B. Not for nodes that have real ones.
simulate: ""

# Give each pod the chips that the Volcano scheduler chose.
volcano: false
# How chips get into a container: auto, env, nodes or cdi.
inject: auto
# The host's folder from which the container runtime reads CDI specs.
cdiDir: /var/run/cdi
# Serve AI cores, and create vNPUs on demand. Needs volcano.
dynamicVNPU: false
# Share chips by quota, with their shared-memory files in this folder of the host. Needs volcano.
softShareDir: ""
# Copy the ConfigMaps of training jobs to the host, for MindCluster's resumable training.
# This lets the plugin read ConfigMaps in every namespace.
mirrorJobFiles: false
# Needed to see an A5 node's DPUs.
hostNetwork: false
# The TCP port for Prometheus metrics. 0 opens none.
metricsPort: 0

# Folders of the host. Only podResourcesDir follows the kubelet's --root-dir.
kubelet:
  pluginDir: /var/lib/kubelet/device-plugins
  podResourcesDir: /var/lib/kubelet/pod-resources

# The contents of MindCluster's files: --set-file files.faultCode=faultCode.json
files:
  faultCode: ""
  faultCustomization: ""
  switchFaultCode: ""
  deviceNameCustomization: ""

nodeSelector: {}
tolerations:
  - operator: Exists
# How many of a pool's nodes an upgrade takes at once: a number or a percentage.
maxUnavailable: 1
resources:
  requests:
    cpu: 50m
    memory: 64Mi
  limits:
    memory: 500Mi
podAnnotations: {}

extraArgs: []
extraEnv: []
extraVolumes: []
extraVolumeMounts: []

# Settings for the nodes labelled berth-ascend/pool=NAME. A pool may set any value
# above. It inherits the keys of image, kubelet and files one by one, and replaces
# any other value whole.
#
# pools:
#   inference:
#     extraArgs: [-shareDevCount=4]
pools: {}
