# shellcheck shell=bash
# Sourced, in place of common.sh, by the checks of packages and deployments: gets their tools.

# shellcheck source=scripts/lib/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

# Settings meant for a real server must reach neither a check's server nor its client.
unset "${!TENSOROPS_@}"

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

# A minimal Debian 12 that is made here from packages, so that no image registry is needed.
ensure_base_image() {
  if ((EUID != 0)); then
    echo "This check builds and runs containers, and needs root." >&2
    return 1
  fi
  # Buildah's other choice of network stack would enable a service.
  ensure_packages netavark buildah mmdebstrap
  buildah images localhost/base &>/dev/null && return
  local archive=$root/build/images/base.tar container
  mkdir -p "$root/build/images"
  mmdebstrap --quiet --mode=root --variant=minbase bookworm "$archive"
  container=$(buildah from scratch)
  buildah add --quiet "$container" "$archive" / >/dev/null
  buildah commit --quiet --rm "$container" localhost/base >/dev/null
  rm "$archive"
}

# build_image BUILDAH_ARGUMENT...
build_image() {
  ensure_base_image
  buildah build --layers --force-rm --pull-never --format docker --build-arg BASE=localhost/base "$@"
}
