#!/usr/bin/env bash
# Runs the benchmarks in a lab of their own, for the rows that need a real API
# server. Arguments go to "go test", as in: lab.sh -bench /fleet
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/../.."
lab=test/lab/cluster.sh
LAB_DIR=$(mktemp -d)
export LAB_DIR
trap '"$lab" down && rm -rf "$LAB_DIR"' EXIT

"$lab" up
# The simulated nodes bring their own kubelets. The rest would only add noise.
for component in kubelet scheduler controller-manager containerd; do "$lab" "stop-$component"; done
"$lab" exec go test -run '^$' -bench . ./test/bench "$@"
