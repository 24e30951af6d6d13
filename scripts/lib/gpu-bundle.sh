#!/usr/bin/env bash
# The program `run` of the bundle that scripts/gpu-check makes. It needs only bash, coreutils, grep,
# glibc 2.36 or later and NVIDIA's driver, and for the comparison a Python with PyTorch ($PYTHON, or
# python3). It writes results/ beside itself.
#
# Usage: run [--rehearse] [--seconds N] [STAGE...]
#
# The stages are parity, serving, benchmark, pytorch and sanitizer. They run in that order, and all
# of them unless some are named. Parity always runs, and pytorch needs benchmark's figures, so it
# brings that stage too. After N seconds in all, 570 by default, the run stops and reports.
#
# The exit status is about correctness alone: 1 after a wrong result or any other failure, 3 if a
# check of correctness could not be finished, and otherwise 0.
# shellcheck disable=SC2317  # The stages are called by name.
set -uo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")" || exit
# Settings meant for a real server must reach neither the servers here nor their client.
unset "${!TENSOROPS_@}"

readonly stages=(parity serving benchmark pytorch sanitizer)
# Besides 0 and failures, a stage can give these.
readonly missed_target=2 not_run=77

server=tensorops-server bench=gpu_bench largest_mib=128 torch_device=cuda
rehearsal=false seconds=570 chosen=
while (($#)); do
  if [[ $1 == --rehearse ]]; then
    rehearsal=true server=server_cuda_emulated bench=gpu_bench_emulated largest_mib=2 torch_device=cpu
    echo "A rehearsal: the GPU is emulated, and no figure below means anything."
  elif [[ $1 == --seconds && ${2:-} =~ ^[1-9][0-9]*$ ]]; then
    seconds=$2
    shift
  elif [[ " ${stages[*]} " == *" $1 "* ]]; then
    chosen+=" ${1/pytorch/benchmark pytorch}"
  else
    echo "Usage: run [--rehearse] [--seconds N] [STAGE...], where the stages are: ${stages[*]}" >&2
    exit 2
  fi
  shift
done
$rehearsal || export REQUIRE_GPU=1
export GOLDEN_DIRECTORY=$PWD/golden

# The second runs even if the first fails, so that one visit to a GPU shows every fault.
parity() {
  local status=0
  bin/offload_test --gtest_brief=1 || status=1
  bin/ops_test --gtest_brief=1 || status=1
  return "$status"
}

# call_server DEVICE: has a server of its own answer two large calls, and keeps its metrics.
call_server() (
  work=results/server-$1
  mkdir "$work"
  "bin/$server" --device="$1" --store=memory --listen=127.0.0.1:0 --drain-delay=0 \
    --metrics-listen=127.0.0.1:0 --address-file="$work/addresses" &
  pid=$!
  trap 'kill "$pid" 2>/dev/null; wait' EXIT
  deadline=$((SECONDS + 120))
  until [[ -f $work/addresses ]]; do
    kill -0 "$pid" 2>/dev/null && ((SECONDS < deadline)) || return 1
    sleep 0.1
  done
  { read -r _ grpc && read -r _ metrics; } <"$work/addresses"
  call() { bin/tensorops "$@" --address "$grpc" --output "$work/$1.npy"; }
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
    "$program" --tool "$tool" --error-exitcode 1 --report-api-errors no \
      bin/offload_test --gtest_filter='*/Gpu' --gtest_brief=1 2>&1 | tee "$log" || return 1
    # It can exit with 0 after failing to start its target.
    grep -q '^\[  PASSED  \] [1-9]' "$log" && ! grep -q '^\[  FAILED' "$log" || return 1
  done
}

benchmark() { "bin/$bench" "$largest_mib" results/benchmark.csv; }

pytorch() {
  local python=${PYTHON:-python3}
  [[ -s results/benchmark.csv ]] || { echo "The benchmark gave no figures." && return "$not_run"; }
  "$python" -c 'import torch' || { echo "Set PYTHON to one with PyTorch." && return "$not_run"; }
  "$python" torch_peer.py results/benchmark.csv --device "$torch_device"
}

# run_stage NAME: prints how it ended. Its output goes to standard error and its log.
run_stage() {
  local left=$((seconds - SECONDS)) status
  ((left > 0)) || { echo "out of time" && return; }
  # In a shell of its own, so that timeout can end it with all that it started.
  timeout --kill-after=5 "$left" bash -uo pipefail -c "
    $(declare -p not_run rehearsal server bench largest_mib torch_device)
    $(declare -f); $1" 2>&1 | tee "results/$1.log" >&2
  status=${PIPESTATUS[0]}
  case $1:$status in
    *:0) echo passed ;;
    benchmark:"$missed_target" | pytorch:"$missed_target") echo "missed a target" ;;
    *:"$not_run") echo "not run" ;;
    *:124 | *:137) if ((SECONDS >= seconds)); then echo "out of time"; else echo FAILED; fi ;;
    *) echo FAILED ;;
  esac
}

rm -rf results
mkdir results
command -v nvidia-smi >/dev/null && nvidia-smi | tee results/machine.log
correctness=() speed=()
for stage in "${stages[@]}"; do
  [[ "parity ${chosen:-${stages[*]}}" == *$stage* ]] || continue
  echo "=== $stage"
  verdict=$(run_stage "$stage")
  # The benchmark checks every output as well as its time. PyTorch's stage only compares times.
  [[ $stage == pytorch ]] || correctness+=("$stage: ${verdict/missed a target/passed}")
  [[ $stage =~ benchmark|pytorch ]] && speed+=("$stage: ${verdict/passed/met its targets}")
done 2>&1

echo "=== summary after $SECONDS s, with the logs in $PWD/results"
{
  echo Correctness
  printf '  %s\n' "${correctness[@]}"
  echo Speed
  printf '  %s\n' "${speed[@]:-not measured}"
} | tee results/summary.txt
[[ ${correctness[*]} != *FAILED* ]] || exit 1
[[ ${correctness[*]} != *"out of time"* ]] || exit 3
# compute-sanitizer cannot run on an emulated GPU.
[[ ${correctness[*]} != *"not run"* ]] || $rehearsal || exit 3
