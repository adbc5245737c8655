{{/*
Object names do not depend on the release, so Helm refuses a second release
instead of putting a second plugin on the nodes.
*/}}
{{- define "berth.name" -}}
berth-ascend{{ if ne . "default" }}-{{ . }}{{ end }}
{{- end }}

{{- define "berth.labels" -}}
app.kubernetes.io/name: berth-ascend
{{- end }}

{{/*
Fills .into with the settings of each pool, by name. "default" is the nodes in no other.
*/}}
{{- define "berth.pools" -}}
{{- $base := omit .values "pools" }}
{{- $_ := set .into "default" $base }}
{{- range $name, $own := .values.pools }}
  {{- $pool := deepCopy $base }}
  {{- range $key, $value := $own }}
    {{- if has $key (list "image" "kubelet" "files") }}
      {{- $group := get $pool $key | default dict }}
      {{- range $field, $text := $value }}{{ $_ := set $group $field $text }}{{ end }}
      {{- $value = $group }}
    {{- end }}
    {{- $_ := set $pool $key $value }}
  {{- end }}
  {{- $_ := set $.into $name $pool }}
{{- end }}
{{- range $name, $pool := .into }}
  {{- if and $pool.dynamicVNPU $pool.softShareDir }}
    {{- fail (printf "pool %s: dynamicVNPU and softShareDir exclude each other" $name) }}
  {{- end }}
  {{- /* The probes are processes of their own, and see none of the plugin's flags. */}}
  {{- range $flag, $instead := dict "state-dir" "set BERTH_STATE_DIR in extraEnv, and mount that folder" "plugin-dir" "set kubelet.pluginDir" }}
    {{- range $pool.extraArgs }}
      {{- if regexMatch (printf "^--?%s(=|$)" $flag) . }}
        {{- fail (printf "pool %s: --%s in extraArgs would hide the plugin from its probes; %s" $name $flag $instead) }}
      {{- end }}
    {{- end }}
  {{- end }}
  {{- range $key := list "dynamicVNPU" "softShareDir" }}
    {{- if and (get $pool $key) (not $pool.volcano) }}
      {{- fail (printf "pool %s: %s needs volcano=true" $name $key) }}
    {{- end }}
  {{- end }}
{{- end }}
{{- end }}

{{/*
Where a pool's plugin sees the host's root. Simulated chips need nothing from it,
unless they are to be injected as device nodes.
*/}}
{{- define "berth.hostRoot" -}}
{{ if or (not .simulate) (has .inject (list "nodes" "cdi")) }}/host{{ end }}
{{- end }}

{{/*
What a pool mounts from the host. The kubelet's and CDI's folders appear at the
plugin's default paths, so commands run by "kubectl exec" need no flags.
*/}}
{{- define "berth.hostPaths" -}}
{{- $root := include "berth.hostRoot" . -}}
paths:
  - {name: device-plugins, host: {{ quote .kubelet.pluginDir }}, at: /var/lib/kubelet/device-plugins, type: Directory}
  - {name: pod-resources, host: {{ quote .kubelet.podResourcesDir }}, at: /var/lib/kubelet/pod-resources, type: Directory, readOnly: true}
  {{- if $root }}
  # Without propagation, this would keep the volumes of ended pods mounted.
  - {name: host, host: /, at: {{ $root }}, type: Directory, readOnly: true, follow: true}
  {{- end }}
  {{- if not .simulate }}
  # The driver's library uses these paths as they are. A container's own /dev
  # lacks the nodes that appear after its start.
  - {name: dev, host: /dev, at: /dev, type: Directory}
  - {name: ascend, host: /usr/local/Ascend, at: /usr/local/Ascend, type: DirectoryOrCreate, readOnly: true}
  {{- if .dynamicVNPU }}
  - {name: host-dev, host: /dev, at: {{ $root }}/dev, type: Directory}
  - {name: vnpu-lock, host: /run/vnpu_cfg_lock, at: /run/vnpu_cfg_lock, type: DirectoryOrCreate}
  # The one file mount: the driver fixes the path, and its folder is all of /etc.
  - {name: vnpu-config, host: /etc/vnpu.cfg, at: /etc/vnpu.cfg, type: File}
  {{- end }}
  {{- end }}
  {{- if eq .inject "cdi" }}
  - {name: cdi, host: {{ quote .cdiDir }}, at: /var/run/cdi, type: DirectoryOrCreate}
  {{- end }}
  {{- with .softShareDir }}
  - {name: share-limits, host: /etc/enpu, at: {{ $root }}/etc/enpu, type: DirectoryOrCreate}
  - {name: share-memory, host: {{ clean . | quote }}, at: {{ print $root . | clean | quote }}, type: DirectoryOrCreate}
  {{- end }}
  {{- if .mirrorJobFiles }}
  - {name: job-reset, host: /user/restore/reset, at: {{ $root }}/user/restore/reset, type: DirectoryOrCreate}
  - {name: job-trace, host: /user/cluster-info/datatrace-config, at: {{ $root }}/user/cluster-info/datatrace-config, type: DirectoryOrCreate}
  {{- end }}
{{- end }}
