#!/usr/bin/env bash
# Builds the release archives and their checksums.
#
# usage: dist.sh [DIR]    (default: dist/ in the repository)
# VERSION overrides "git describe". RELEASE=0 keeps paths and symbols, and is
# quicker where Go's cache is warm.
set -euo pipefail
# shellcheck source-path=SCRIPTDIR source=build-lib.sh
source "$(dirname "${BASH_SOURCE[0]}")/build-lib.sh"

(($# <= 1)) || die "usage: dist.sh [DIR]"
need go tar gzip sha256sum
RELEASE=${RELEASE:-1}
out=$(realpath -m "${1:-$repo/dist}")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

for arch in amd64 arm64; do
	name=berth_${VERSION}_linux_$arch
	mkdir "$work/$name"
	cp "$repo/LICENSE" "$work/$name"
	for command in ascend-device-plugin skeleton-device-plugin berth-conformance; do
		compile "$arch" "$command" "$work/$name/$command"
	done
	pack -C "$work" -c "$name" | gzip -n >"$work/$name.tar.gz"
done

cd "$work"
sha256sum -- *.tar.gz >SHA256SUMS
mkdir -p "$out"
mv -- *.tar.gz SHA256SUMS "$out"
cat "$out/SHA256SUMS"
