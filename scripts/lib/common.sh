# shellcheck shell=bash
# Sourced by every script: finds the checkout, installs what is missing, and builds.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
# shellcheck source=scripts/lib/packages.sh
source "$root/scripts/lib/packages.sh"

# Installs those of the named Debian packages that are missing.
ensure_packages() {
  if ! command -v dpkg-query >/dev/null; then
    echo "This is not a Debian system; assuming that it has the equivalents of: $*" >&2
    return
  fi
  local missing=() package as_root=()
  for package in "$@"; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed* ]] ||
      missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  ((EUID == 0)) || as_root=(sudo)
  echo "Installing ${missing[*]}" >&2
  "${as_root[@]}" apt-get update -qq >&2
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -y -qq --no-install-recommends "${missing[@]}" >&2
}

# ensure_venv NAME: makes build/venv/NAME hold what scripts/requirements/NAME.txt lists.
ensure_venv() {
  local venv=$root/build/venv/$1 requirements=$root/scripts/requirements/$1.txt
  cmp -s "$requirements" "$venv/installed.txt" && return
  ensure_packages python3 python3-venv
  /usr/bin/python3 -m venv "$venv"
  "$venv/bin/pip" install --quiet --requirement "$requirements" >&2
  cp "$requirements" "$venv/installed.txt"
}

# configure DIRECTORY [CMAKE_ARGUMENT...]
configure() {
  local directory=$root/$1
  shift
  cmake -S "$root" -B "$directory" -G Ninja --log-level=WARNING \
    -DCMAKE_CXX_COMPILER_LAUNCHER=ccache "$@" >&2
}

# compile DIRECTORY [TARGET...]
compile() {
  local directory=$root/$1
  shift
  # Relative paths let checkouts in different places share the compiler cache.
  CCACHE_BASEDIR=$root ninja -C "$directory" -j "$(nproc)" "$@" >&2
}
