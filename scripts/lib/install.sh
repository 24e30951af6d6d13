# shellcheck shell=bash disable=SC2154  # common.sh sets $root.
# Part of common.sh: installs from Debian, PyPI and conda-forge. Only ensure_packages needs root or
# sudo, and only while a package is missing.

# Installs those of the named Debian packages that are missing. None may start a service.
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
  if ((EUID != 0)); then
    if ! command -v sudo >/dev/null; then
      echo "There is no sudo here, so first run this as root: apt-get install ${missing[*]}" >&2
      return 1
    fi
    as_root=(sudo)
  fi
  echo "Installing ${missing[*]}" >&2
  "${as_root[@]}" apt-get update -qq >&2
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -y -qq --no-install-recommends "${missing[@]}" >&2
}

# unpack_packages DIRECTORY PACKAGE...: the files of Debian packages, without installing them, which
# could start a service.
unpack_packages() (
  directory=$1
  shift
  [[ -f $directory/unpacked.txt && $(<"$directory/unpacked.txt") == "$*" ]] && return
  rm -rf "$directory"
  mkdir -p "$directory/apt/partial"
  cd "$directory" || return
  # The system's package lists may be stale or absent, and only root can update them.
  apt=(apt-get -qq -o "Dir::State::Lists=$PWD/apt" -o "Dir::Cache=$PWD/apt"
    -o "APT::Sandbox::User=$(id -un)")
  "${apt[@]}" update >&2
  "${apt[@]}" download "$@" >&2
  for archive in *.deb; do dpkg-deb --extract "$archive" .; done
  rm -r apt ./*.deb
  echo "$*" >unpacked.txt
)

# ensure_venv NAME: makes build/venv/NAME hold what scripts/requirements/NAME.txt lists.
ensure_venv() {
  local venv=$root/build/venv/$1 requirements=$root/scripts/requirements/$1.txt
  cmp -s "$requirements" "$venv/installed.txt" && return
  ensure_packages ca-certificates python3 python3-venv
  /usr/bin/python3 -m venv "$venv"
  "$venv/bin/python" -m pip install --quiet --requirement "$requirements" >&2
  cp "$requirements" "$venv/installed.txt"
}

# ensure_conda DIRECTORY PACKAGE...: an environment of conda-forge's packages.
ensure_conda() {
  local directory=$1
  # The record names the directory, because an environment does not survive a move.
  [[ -f $directory/installed.txt && $(<"$directory/installed.txt") == "$*" ]] && return
  echo "Installing from conda-forge into ${directory#"$root"/}" >&2
  ensure_venv conda-installer
  rm -rf "$directory"
  "$root/build/venv/conda-installer/bin/python" "$root/scripts/lib/conda_install.py" "$@"
  echo "$*" >"$directory/installed.txt"
}
