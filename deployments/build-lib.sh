# shellcheck shell=bash
# What image/build.sh and dist.sh have in common.

repo=$(realpath "$(dirname "${BASH_SOURCE[0]}")/..")

die() {
	echo "${0##*/}: $*" >&2
	exit 1
}

need() {
	local program
	for program; do
		command -v "$program" >/dev/null || die "$program is needed but not installed"
	done
}

VERSION=${VERSION:-$(git -C "$repo" describe --tags --always --dirty)} || die "set VERSION: git cannot tell it"
[[ $VERSION =~ ^[A-Za-z0-9][A-Za-z0-9._+-]*$ ]] || die "VERSION is '$VERSION', but may hold only letters, digits and ._+-"

# compile ARCH COMMAND OUT. Unless RELEASE is 1, a native build differs from a
# plain "go build" only in the link, so the two share Go's cache.
compile() (
	local flags=() ldflags="-X main.version=$VERSION"
	if [[ ${RELEASE:-} == 1 ]]; then
		flags=(-trimpath)
		ldflags+=" -s -w"
	fi
	if [[ $1 != "$(go env GOHOSTARCH)" ]]; then
		case $1 in
		amd64) export CC=x86_64-linux-gnu-gcc ;;
		arm64) export CC=aarch64-linux-gnu-gcc ;;
		esac
		need "$CC"
	fi
	CGO_ENABLED=1 GOOS=linux GOARCH=$1 go -C "$repo" build "${flags[@]}" -ldflags="$ldflags" -o "$3" "./cmd/$2"
)

# pack ARGS...: tar, with nothing of the builder's identity or clock in the result.
pack() { tar --sort=name --mtime=@0 --numeric-owner --owner=0 --group=0 --mode=go-w,a-s,a+rX "$@"; }
