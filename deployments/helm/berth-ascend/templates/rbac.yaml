{{- $pools := dict }}
{{- include "berth.pools" (dict "values" .Values "into" $pools) }}
{{- $mirror := false }}
{{- range $pools }}{{ $mirror = or $mirror .mirrorJobFiles }}{{ end -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: berth-ascend
  namespace: {{ quote .Release.Namespace }}
  labels:
    {{- include "berth.labels" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: berth-ascend
  labels:
    {{- include "berth.labels" . | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list, watch, patch]}
  - {apiGroups: [""], resources: [nodes], verbs: [get, list, watch]}
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
  {{- if $mirror }}
  - {apiGroups: [""], resources: [configmaps], verbs: [list, watch]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: berth-ascend
  labels:
    {{- include "berth.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: berth-ascend}
subjects:
  - {kind: ServiceAccount, name: berth-ascend, namespace: {{ quote .Release.Namespace }}}
---
# MindCluster's other components look in kube-system, wherever the plugin runs.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: berth-ascend
  namespace: kube-system
  labels:
    {{- include "berth.labels" . | nindent 4 }}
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
    {{- include "berth.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: berth-ascend}
subjects:
  - {kind: ServiceAccount, name: berth-ascend, namespace: {{ quote .Release.Namespace }}}
