# shellcheck shell=bash
# Sourced, in place of common.sh, by the checks of packages and deployments: gets their tools.

# shellcheck source=scripts/lib/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

# Settings meant for a real server must reach neither a check's server nor its client.
unset "${!TENSOROPS_@}"

# unpack_packages DIRECTORY PACKAGE...: the files of Debian packages, without installing them, which
# could start a service.
unpack_packages() (
  directory=$1
  shift
  [[ -f $directory/unpacked.txt && $(<"$directory/unpacked.txt") == "$*" ]] && return
  rm -rf "$directory"
  mkdir -p "$directory"
  cd "$directory" || return
  ((EUID != 0)) || apt-get update -qq >&2
  apt-get download -qq -o APT::Sandbox::User=root "$@" >&2
  for archive in *.deb; do dpkg-deb --extract "$archive" .; done
  rm ./*.deb
  echo "$*" >unpacked.txt
)

# ensure_conda DIRECTORY PACKAGE...: an environment of conda-forge's packages.
ensure_conda() {
  local directory=$1
  shift
  [[ -f $directory/installed.txt && $(<"$directory/installed.txt") == "$*" ]] && return
  if ! command -v micromamba >/dev/null; then
    echo "This check needs micromamba, to install from conda-forge: $*" >&2
    return 1
  fi
  micromamba create --yes --quiet --prefix "$directory" --channel conda-forge "$@" >&2
  echo "$*" >"$directory/installed.txt"
}

ensure_cluster_tools() {
  ensure_conda "$root/build/tools/cluster" docker-compose etcd kubernetes-client kubernetes-server
  PATH=$root/build/tools/cluster/bin:$PATH
}

# deploy_tests PYTEST_ARGUMENT...
deploy_tests() {
  ensure_venv deploy
  (cd "$root/tests/deploy" && "$root/build/venv/deploy/bin/pytest" "$@")
}

# Keeps its images under build/, and needs no daemon.
buildah() {
  BUILDAH_ISOLATION=chroot command buildah --root "$root/build/images/root" \
    --runroot "$root/build/images/run" --storage-driver overlay \
    --storage-opt overlay.skip_mount_home=true "$@"
}

# build_image BUILDAH_ARGUMENT...: builds on a minimal Debian 12 that is made here from packages, so
# that no image registry is needed.
build_image() {
  if ((EUID != 0)); then
    echo "This check builds and runs containers, and needs root." >&2
    return 1
  fi
  ensure_packages buildah mmdebstrap
  if ! buildah images localhost/base &>/dev/null; then
    local archive=$root/build/images/base.tar container
    mmdebstrap --quiet --mode=root --variant=minbase bookworm "$archive"
    container=$(buildah from scratch)
    buildah add --quiet "$container" "$archive" / >/dev/null
    buildah commit --quiet --rm "$container" localhost/base >/dev/null
    rm "$archive"
  fi
  buildah build --layers --force-rm --pull-never --format docker --build-arg BASE=localhost/base "$@"
}
