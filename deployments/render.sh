#!/usr/bin/env bash
# Renders the plain manifests from the chart.
#
# usage: render.sh [DIR]    (default: manifests/ beside this script)
set -euo pipefail
here=$(dirname "${BASH_SOURCE[0]}")
out=${1:-$here/manifests}

render() {
	local text
	text=$(helm template berth-ascend "$here/helm/berth-ascend" --namespace kube-system "${@:2}")
	{
		echo "# Made from the Helm chart by deployments/render.sh. Set the image before applying it."
		# Helm's releases differ in the blank lines between documents.
		grep -v -e '^# Source: ' -e '^$' <<<"$text"
	} >"$out/$1"
}

mkdir -p "$out"
render berth-ascend.yaml
render berth-ascend-volcano.yaml --set volcano=true
