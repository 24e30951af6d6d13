# shellcheck shell=bash
# Sourced, in place of common.sh, by the image's build and by tools.sh: builds on conda-forge.

# shellcheck source=scripts/lib/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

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
  echo "Installing from conda-forge: $*" >&2
  ensure_venv conda-installer
  "$root/build/venv/conda-installer/bin/python" "$root/scripts/lib/conda_install.py" \
    "$directory" "$@"
  echo "$*" >"$directory/installed.txt"
}

# ensure_conda_dependencies DIRECTORY [PACKAGE...]: the compiler and all that the programs need.
ensure_conda_dependencies() {
  local pinned
  mapfile -t pinned < <(grep -v '^#' "$root/scripts/requirements/conda.txt")
  ensure_packages ca-certificates ccache
  ensure_conda "$1/env" "${pinned[@]}" "${@:2}"
  # conda-forge lacks these. In a prefix of their own, they do not bring Debian's gRPC into view.
  unpack_packages "$1/debian" civetweb libcivetweb-dev libcivetweb1 libcsv-dev libcsv3 \
    libfarmhash-dev libhighwayhash-dev librandom123-dev
}

# configure_on_conda DIRECTORY BUILD_DIRECTORY [CMAKE_ARGUMENT...]: also puts its tools on the PATH.
configure_on_conda() {
  PATH=$1/env/bin:$PATH
  # conda-forge's Abseil links only with code that has NDEBUG.
  configure "$2" -DCMAKE_PREFIX_PATH="$1/env;$1/debian/usr" \
    -DCMAKE_LIBRARY_ARCHITECTURE="$(uname -m)-linux-gnu" -DCMAKE_IGNORE_PREFIX_PATH='/usr;/' \
    -DCMAKE_CXX_FLAGS="-DNDEBUG -isystem $1/debian/usr/include" "${@:3}"
}

# bundle_libraries DIRECTORY TARGET PROGRAM...: copies what the programs load from DIRECTORY to the
# same path under TARGET. With it go its packages' licences, and their records, which scanners read.
bundle_libraries() {
  local directory=$1 target=$2 library record package
  ldd "${@:3}" | awk '$2 == "=>" { print $3 }' | grep "^$directory/" |
    xargs realpath --no-symlinks | sort -u | while read -r library; do
    install -D --strip --mode 644 "$library" "$target$library"
    [[ $library == "$directory"/env/* ]] || continue
    record=$(grep -lF "\"${library#"$directory"/env/}\"" "$directory"/env/conda-meta/*.json)
    install -D --mode 644 "$record" "$target$record"
    package=$(sed -n 's/^ *"extracted_package_dir": "\(.*\)",$/\1/p' "$record")
    [[ -d $package/info/licenses ]] || continue
    mkdir -p "$target$directory/licenses"
    cp -rT "$package/info/licenses" "$target$directory/licenses/${package##*/}"
  done
  cp --parents "$directory"/debian/usr/share/doc/{libcivetweb1,libcsv3}/copyright "$target"
  # This is where conda-forge's OpenSSL looks for the system's authorities.
  mkdir -p "$target$directory/env/ssl"
  ln -s /etc/ssl/certs/ca-certificates.crt "$target$directory/env/ssl/cert.pem"
}
