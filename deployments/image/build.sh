#!/usr/bin/env bash
# Builds the plugin's image on a Debian machine, with no daemon, registry or root.
#
# usage: build.sh amd64|arm64 NAME:TAG OUT.tar
#
# The base layer is unpacked from packages of this machine's apt sources, and
# kept in $XDG_CACHE_HOME/berth-image. VERSION overrides "git describe".
# RELEASE=1 fetches current packages, and strips paths and symbols.
set -euo pipefail
here=$(realpath "$(dirname "${BASH_SOURCE[0]}")")
# shellcheck source-path=SCRIPTDIR source=../build-lib.sh
source "$here/../build-lib.sh"
umask 022

(($# == 3)) || die "usage: build.sh amd64|arm64 NAME:TAG OUT.tar"
arch=$1 name=$2 out=$3
[[ $arch == amd64 || $arch == arm64 ]] || die "the architecture is '$arch', but must be amd64 or arm64"
[[ $name =~ ^[a-z0-9][a-z0-9._:/-]*:[A-Za-z0-9_][A-Za-z0-9._-]*$ ]] || die "'$name' is not of the form NAME:TAG"
need go apt-get dpkg-deb flock jq tar sha256sum

cache=$(realpath -m "${XDG_CACHE_HOME:-$HOME/.cache}/berth-image/$arch")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# Downloads the packages and all they depend on. This apt has a state of its own
# in which nothing is installed, and runs none of the machine's hooks.
download() {
	local packages
	mkdir -p "$cache/lists/partial" "$work/debs/partial"
	touch "$work/status"
	printf '#clear %s;\n' APT::Update::{Pre-Invoke,Post-Invoke,Post-Invoke-Success} APT::Architectures >"$work/apt.conf"
	local apt=(apt-get -qq -c "$work/apt.conf" -o "APT::Architecture=$arch" -o "APT::Architectures::=$arch"
		-o "Dir::State=$cache" -o "Dir::State::lists=$cache/lists" -o "Dir::State::status=$work/status"
		-o "Dir::Cache=$work" -o "Dir::Cache::archives=$work/debs"
		-o "APT::Sandbox::User=$(id -un)" -o Debug::NoLocking=true -o Acquire::Languages=none)
	# A source that fails may well be one that has none of the packages.
	"${apt[@]}" update || echo "${0##*/}: going on with the sources that answered" >&2
	mapfile -t packages <"$here/packages"
	"${apt[@]}" install --download-only --no-install-recommends "${packages[@]}"
}

# No package script runs, so what they would set up is done here.
unpack() {
	local root=$1 dir deb
	for dir in bin sbin lib lib64; do
		mkdir -p "$root/usr/$dir"
		ln -s "usr/$dir" "$root/$dir"
	done
	mkdir -p "$root/var/lib/dpkg" "$root/usr/local/bin"
	for deb in "$work"/debs/*.deb; do
		dpkg-deb --fsys-tarfile "$deb" | tar -x -C "$root" --keep-directory-symlink --no-same-owner \
			--exclude=./usr/share/{man,info,locale}
		# Vulnerability scanners read this list.
		printf '%s\nStatus: install ok installed\n\n' "$(dpkg-deb --field "$deb")" >>"$root/var/lib/dpkg/status"
	done
	find "$root/usr/share/doc" -type f ! -name copyright -delete
	cat "$root/usr/share/base-passwd/passwd.master" "$here/users" >"$root/etc/passwd"
	cat "$root/usr/share/base-passwd/group.master" "$here/groups" >"$root/etc/group"
	ln -s mawk "$root/usr/bin/awk"
	ln -s ../proc/self/mounts "$root/etc/mtab"
	rm -rf "$root/var/run" "$root/tmp"
	ln -s ../run "$root/var/run"
	# The SoC's daemons name their loader in /lib64.
	[[ $arch != arm64 ]] || ln -s ../lib/ld-linux-aarch64.so.1 "$root/usr/lib64/"
}

build_base() {
	local root=$work/base layer=$cache/partial id dir
	download >&2
	unpack "$root"
	while read -r _ dir; do mkdir -p "$root/$(dirname "$dir")"; done <"$here/folders"
	pack -C "$root" -cf "$layer" .
	mkdir "$root/tmp"
	pack -C "$root" -rf "$layer" --mode=1777 ./tmp
	while read -r id dir; do
		mkdir "$root/$dir"
		pack -C "$root" -rf "$layer" --owner="$id" --group="$id" --mode=0750 "./$dir"
	done <"$here/folders"
	rm -f "$cache"/base-*.tar
	mv "$layer" "$1"
}

digest() { sha256sum | cut -c1-64; }

mkdir -p "$cache" "$work/image" "$work/top/usr/local/bin"
base=$cache/base-$(cat "$here"/{build.sh,../build-lib.sh,packages,users,groups,folders} /etc/os-release | digest).tar
{
	flock 9
	[[ -f $base && ${RELEASE:-} != 1 ]] || build_base "$base"
	cp "$base" "$work/image/base.tar"
} 9>"$cache/build.lock"

compile "$arch" ascend-device-plugin "$work/top/usr/local/bin/ascend-device-plugin"
ln -s ascend-device-plugin "$work/top/usr/local/bin/device-plugin"
install -m 755 "$here/run_for_310P_1usoc.sh" "$work/top"
install -D -m 644 "$repo/LICENSE" "$work/top/usr/share/doc/berth/LICENSE"
pack -C "$work/top" -cf "$work/image/plugin.tar" .

lib=/usr/local/Ascend/driver/lib64
jq -n --arg arch "$arch" --arg version "$VERSION" --arg libraries "$lib:$lib/driver:$lib/common" '{
	os: "linux", architecture: $arch,
	config: {
		Entrypoint: ["/usr/local/bin/ascend-device-plugin"],
		Env: ["PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", "LD_LIBRARY_PATH=\($libraries)"],
		Labels: {"org.opencontainers.image.version": $version}},
	rootfs: {type: "layers", diff_ids: $ARGS.positional | map("sha256:" + .)}}' \
	--args "$(digest <"$work/image/base.tar")" "$(digest <"$work/image/plugin.tar")" >"$work/image/config.json"
jq -n --arg name "$name" '[{Config: "config.json", RepoTags: [$name], Layers: ["base.tar", "plugin.tar"]}]' \
	>"$work/image/manifest.json"
mkdir -p "$(dirname -- "$out")"
pack -C "$work/image" -c manifest.json config.json base.tar plugin.tar >"$out.partial"
mv -- "$out.partial" "$out"
