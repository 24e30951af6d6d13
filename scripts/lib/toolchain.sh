# shellcheck shell=bash disable=SC2154  # common.sh sets $root.
# Part of common.sh: builds with the compiler and libraries that requirements/conda.txt pins.

toolchain=$root/build/toolchain

ensure_toolchain() {
  local pinned
  if [[ $root == *[[:space:],:]* ]]; then
    echo "The compiler cannot work under a path with a space, comma or colon. Move $root" >&2
    return 1
  fi
  mapfile -t pinned < <(grep -v '^#' "$root/scripts/requirements/conda.txt")
  ensure_packages ca-certificates python3
  ensure_conda "$toolchain/env" "${pinned[@]}"
  # conda-forge lacks these. In a prefix of their own, they do not bring Debian's gRPC into view.
  unpack_packages "$toolchain/debian" civetweb libcivetweb-dev libcivetweb1 libcsv-dev libcsv3 \
    libfarmhash-dev libhighwayhash-dev librandom123-dev
  unpack_arrow "$toolchain/arrow"
}

# unpack_arrow PREFIX: the headers and two libraries of Apache Arrow's wheel, without its Python.
unpack_arrow() (
  requirements=$root/scripts/requirements/arrow.txt
  cmp -s "$requirements" "$1/unpacked.txt" && return
  rm -rf "$1"
  mkdir -p "$1/lib"
  cd "$1" || return
  ensure_venv conda-installer
  "$root/build/venv/conda-installer/bin/python" -m pip install --quiet --no-deps --no-compile \
    --only-binary :all: --root-user-action=ignore --target wheel --requirement "$requirements" >&2
  mv wheel/pyarrow/include wheel/pyarrow-*.dist-info/licenses .
  for name in libarrow libparquet; do
    mv "wheel/pyarrow/$name".so.* lib
    ln -rs "lib/$name".so.* "lib/$name.so"
  done
  rm -r wheel
  cp "$requirements" unpacked.txt
)

# pinned PROGRAM ARGUMENT...: runs one of the toolchain's programs, which are not on the PATH.
pinned() { "$toolchain/env/bin/$1" "${@:2}"; }

# CMake reads these only when it first configures a directory.
toolchain_settings() { cat "$toolchain"/{env/installed.txt,arrow/unpacked.txt} "$root/cmake/Pinned.cmake"; }

# is_configured DIRECTORY: whether it was last configured with the toolchain as it is now.
is_configured() { toolchain_settings | cmp -s - "$root/$1/toolchain.txt"; }

# configure DIRECTORY [CMAKE_ARGUMENT...]: warnings are errors if CI=true.
configure() {
  local directory=$root/$1
  ensure_toolchain
  # A package's files keep their old dates, so without its log Ninja compiles everything again.
  is_configured "$1" || rm -rf "$directory"/{CMakeCache.txt,CMakeFiles,.ninja_log}
  pinned cmake -S "$root" -B "$directory" -G Ninja --log-level=WARNING \
    -DCMAKE_TOOLCHAIN_FILE="$root/cmake/Pinned.cmake" \
    -DCMAKE_CXX_COMPILER_LAUNCHER="$(command -v ccache)" \
    -DTENSOROPS_WERROR="${CI:-false}" "${@:2}" >&2
  toolchain_settings >"$directory/toolchain.txt"
}

# configure_with_module VERSION [CMAKE_ARGUMENT...]: configures build/ to make the native module too,
# for that version of Python. The headers are conda-forge's, so the system needs none.
configure_with_module() {
  local python=$toolchain/python-$1
  ensure_conda "$python" "python=$1" nanobind=2.12.0 'numpy>=2'
  is_configured build || configure build -DTENSOROPS_TESTS=OFF
  configure build -DTENSOROPS_PYTHON_PREFIX="$python" "${@:2}"
}

# compile DIRECTORY [TARGET...]: runs $JOBS compilers at a time, or one for each core.
compile() {
  # These settings let checkouts in different places share the compiler cache.
  CCACHE_BASEDIR=$root CCACHE_COMPILERCHECK=content \
    pinned ninja -C "$root/$1" -j "${JOBS:-$(nproc)}" "${@:2}" >&2
}

# run_tests DIRECTORY [CTEST_ARGUMENT...]
run_tests() {
  pinned ctest --test-dir "$root/$1" --output-on-failure --no-tests=error -j "${JOBS:-$(nproc)}" "${@:2}"
}

# install_wheel PYTHON: installs the Linux wheel, which it builds in build/wheel if that is stale.
install_wheel() {
  local wheel=("$root"/build/wheel/*.whl)
  configure_with_module 3.11 >/dev/null
  compile build tensorops-server tensorops_cli tensorops_native
  if [[ ! -f ${wheel[0]} || $(cd "$root" && find build/bin build/client/{native,parquet}/*.so client/python \
    pyproject.toml scripts/lib -type f -newer "${wheel[0]}") ]]; then
    ensure_venv python
    rm -rf "$root/build/wheel"
    (cd "$root" && build/venv/python/bin/python -m hatchling build -t wheel -d build/wheel >&2)
    wheel=("$root"/build/wheel/*.whl)
  fi
  local pip=("$1" -m pip install --quiet --root-user-action=ignore "${wheel[0]}")
  "${pip[@]}" --force-reinstall --no-deps && "${pip[@]}"
}

# Builds the client library alone in build-debian, with Debian's own compiler, CMake and gRPC.
build_client_on_debian() {
  ensure_packages ccache cmake g++ ninja-build \
    libabsl-dev libfmt-dev libgrpc++-dev libprotobuf-dev protobuf-compiler-grpc
  cmake -S "$root" -B "$root/build-debian" -G Ninja --log-level=WARNING -DTENSOROPS_PROGRAMS=OFF \
    -DCMAKE_CXX_COMPILER_LAUNCHER=ccache -DTENSOROPS_WERROR="${CI:-false}" >&2
  CCACHE_BASEDIR=$root ninja -C "$root/build-debian" -j "${JOBS:-$(nproc)}" >&2
}

# build_consumer SOURCE OUTPUT BUILD: compiles a project that uses find_package(tensorops). It gets
# the client library from BUILD, installed under OUTPUT, and the compiler and libraries that BUILD has.
build_consumer() {
  local source=$1 output=$2 build=$3 cmake settings
  cmake=$(sed -n 's/^CMAKE_COMMAND:INTERNAL=//p' "$build/CMakeCache.txt")
  mapfile -t settings < <(sed -nE 's/^CMAKE_(MAKE_PROGRAM|TOOLCHAIN_FILE):/-D&/p' "$build/CMakeCache.txt")
  "$cmake" --install "$build" --component development --prefix "$output/installed" >/dev/null
  # Moved afterwards, so that no path from the installation can be relied on.
  mv "$output/installed" "$output/prefix"
  "$cmake" -S "$source" -B "$output" -G Ninja --log-level=WARNING "${settings[@]}" \
    -Dtensorops_ROOT="$output/prefix" >&2
  "$cmake" --build "$output" >&2
}

# built_checkout REVISION|CHECKOUT: prints the path of a checkout whose programs are built. A git
# revision is unpacked in build/revisions, and built by its own scripts.
built_checkout() {
  if [[ -x $1/build/bin/tensorops-server ]]; then
    realpath "$1"
    return
  fi
  local commit
  commit=$(git -C "$root" rev-parse --verify --short "$1^{commit}") || return
  mkdir -p "$root/build/revisions/$commit"
  git -C "$root" archive "$commit" | tar -x -C "$root/build/revisions/$commit" || return
  "$root/build/revisions/$commit/scripts/build" >&2 || return
  echo "$root/build/revisions/$commit"
}
