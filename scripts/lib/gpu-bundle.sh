#!/usr/bin/env bash
# The program `run` of the bundle that scripts/gpu-check makes. It needs only bash, coreutils, grep,
# glibc 2.36 or later and NVIDIA's driver, and for the comparison a Python with PyTorch ($PYTHON, or
# python3). It writes results/ beside itself, and exits with 0 only if every stage passed.
#
# Usage: run [--rehearse]
# shellcheck disable=SC2317  # The stages are called by name.
set -uo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")" || exit
# Settings meant for a real server must reach neither the servers here nor their client.
unset "${!TENSOROPS_@}"

# Besides 0 and failures, a stage can give these.
readonly missed_target=2 not_run=77

rehearsal=false server=tensorops-server bench=gpu_bench largest_mib=128 torch_device=cuda
case $* in
  --rehearse)
    rehearsal=true server=server_cuda_emulated bench=gpu_bench_emulated largest_mib=2 torch_device=cpu
    echo "A rehearsal: the GPU is emulated, and no figure below means anything."
    ;;
  "") export REQUIRE_GPU=1 ;;
  *) echo "Usage: run [--rehearse]" >&2 && exit 2 ;;
esac
export GOLDEN_DIRECTORY=$PWD/golden
# Only our programs get the bundled libraries. Python has its own.
ours=(env "LD_LIBRARY_PATH=$PWD/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}")

parity() {
  "${ours[@]}" bin/offload_test --gtest_brief=1 && "${ours[@]}" bin/ops_test --gtest_brief=1
}

# call_server DEVICE: has a server of its own answer two large calls, and keeps its metrics.
call_server() (
  work=results/server-$1
  mkdir "$work"
  "${ours[@]}" "bin/$server" --device="$1" --store=memory --listen=127.0.0.1:0 --drain-delay=0 \
    --metrics-listen=127.0.0.1:0 --address-file="$work/addresses" &
  pid=$!
  trap 'kill "$pid" 2>/dev/null; wait' EXIT
  deadline=$((SECONDS + 120))
  until [[ -f $work/addresses ]]; do
    kill -0 "$pid" 2>/dev/null && ((SECONDS < deadline)) || return 1
    sleep 0.1
  done
  { read -r _ grpc && read -r _ metrics; } <"$work/addresses"
  call() { "${ours[@]}" bin/tensorops "$@" --address "$grpc" --output "$work/$1.npy"; }
  call bucketize results/input.csv --boundaries 0,0.5,1000,123456.5,999999 || return 1
  call shuffle results/input.csv --seed 1,2 || return 1
  exec 3<>"/dev/tcp/${metrics%:*}/${metrics##*:}"
  printf 'GET /metrics HTTP/1.0\r\n\r\n' >&3
  grep '^tensorops_device' <&3 | tee "$work/metrics"
)

serving() {
  local device op
  seq -1000 1000000 >results/input.csv
  for device in cpu cuda auto; do
    echo "--device $device"
    call_server "$device" || return 1
    for op in bucketize shuffle; do
      if [[ $(sha256sum <"results/server-cpu/$op.npy") != $(sha256sum <"results/server-$device/$op.npy") ]]; then
        echo "$op differs from the CPU's" && return 1
      fi
    done
  done
  grep -qx 'tensorops_device_calls_total{device="cuda"} 2' results/server-cuda/metrics || return 1
  rm results/input.csv results/server-*/*.npy
}

sanitizer() {
  local program tool log
  # The host's own is the likelier to match its driver.
  program=$(PATH=$PATH:/usr/local/cuda/bin:$PWD/compute-sanitizer command -v compute-sanitizer) ||
    { echo "There is no compute-sanitizer." && return "$not_run"; }
  "$program" --version || return 1
  if $rehearsal; then echo "It needs a GPU." && return "$not_run"; fi
  for tool in memcheck racecheck initcheck synccheck; do
    log=results/$tool.log
    # Our own code checks each call's status, and polling makes many that say "not ready".
    "${ours[@]}" "$program" --tool "$tool" --error-exitcode 1 --report-api-errors no \
      bin/offload_test --gtest_filter='*/Gpu' --gtest_brief=1 2>&1 | tee "$log" || return 1
    # It can exit with 0 after failing to start its target.
    grep -q '^\[  PASSED  \] [1-9]' "$log" && ! grep -q '^\[  FAILED' "$log" || return 1
  done
}

benchmark() { "${ours[@]}" "bin/$bench" "$largest_mib" results/benchmark.csv; }

pytorch() {
  local python=${PYTHON:-python3}
  [[ -s results/benchmark.csv ]] || { echo "The benchmark gave no figures." && return "$not_run"; }
  "$python" -c 'import torch' || { echo "Set PYTHON to one with PyTorch." && return "$not_run"; }
  "$python" torch_peer.py results/benchmark.csv --device "$torch_device"
}

rm -rf results
mkdir results
command -v nvidia-smi >/dev/null && nvidia-smi | tee results/machine.log
exit_status=0
for stage in parity serving sanitizer benchmark pytorch; do
  echo "=== $stage"
  "$stage" 2>&1 | tee "results/$stage.log"
  case ${PIPESTATUS[0]} in
    0) verdict=passed ;;
    "$missed_target") verdict="missed a target" ;;
    "$not_run") verdict="not run" ;;
    *) verdict=FAILED ;;
  esac
  # A rehearsal can meet no target, and need not have every tool.
  if [[ $verdict == FAILED ]] || { [[ $verdict != passed ]] && ! $rehearsal; }; then exit_status=1; fi
  echo "$stage: $verdict" >>results/summary.txt
done
echo "=== summary, with the logs in $PWD/results"
cat results/summary.txt
exit "$exit_status"
