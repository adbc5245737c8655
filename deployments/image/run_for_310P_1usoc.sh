#!/bin/bash
# Starts the plugin on an Atlas 200I SoC A1, whose driver answers only while two
# of its daemons run in the same container. MindCluster's manifests mount those
# from the host, and call this script by name. Arguments go to the plugin.
set -euo pipefail

for daemon in /var/slogd /var/dmp_daemon; do
	if [[ ! -f $daemon ]]; then
		echo "$0: mount the host's $daemon at the same path" >&2
		exit 1
	fi
done

# The manifests put the host's libyaml there.
export LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}/usr/lib64

as() { setpriv --reuid="$1" --regid="$1" --init-groups -- "${@:2}"; }
as HwHiAiUser /var/slogd -d &
as HwDmUser /var/dmp_daemon -I -M -U 8087 &

# The plugin retries the driver until the daemons are up.
exec device-plugin -volcanoType=true -presetVirtualDevice=true \
	-logFile=/var/log/mindx-dl/devicePlugin/devicePlugin.log -logLevel=0 "$@"
