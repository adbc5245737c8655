#!/usr/bin/env bash
# Runs the end-to-end tests in a lab of their own. Arguments go to "go test".
# With LAB_DIR set, the lab in that folder is used, started if need be, and left up.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/../.."
lab=test/lab/cluster.sh
work=$(mktemp -d)
keep=${LAB_DIR:-}
export LAB_DIR=${keep:-$work/lab}

finish() {
	local status=$?
	wait
	[[ -n $keep ]] || "$lab" down
	if ((status != 0)) && [[ -d $LAB_DIR/logs ]]; then
		echo "The cluster's logs are in $LAB_DIR/logs" >&2
		rm -rf "$work/build"
	else
		rm -rf "$work"
	fi
}
trap finish EXIT

{ "$lab" status >/dev/null 2>&1 || "$lab" up; } &
deployments/image/build.sh amd64 localhost/berth-ascend:e2e "$work/build/ascend.tar"
CGO_ENABLED=0 go build -o "$work/build/skeleton/plugin" ./cmd/skeleton-device-plugin
wait $!
"$lab" import-image "$work/build/ascend.tar"
"$lab" build-image localhost/berth-skeleton:e2e "$work/build/skeleton" /plugin

go test -tags e2e -count=1 -timeout 30m -v ./test/e2e "$@"
