# shellcheck shell=bash disable=SC2154  # common.sh sets $root.
# Sourced after common.sh: provides a $python that has TensorFlow and the wheel.

ensure_venv bench
python=$root/build/venv/bench/bin/python
install_wheel "$python"
export KERAS_BACKEND=tensorflow TF_CPP_MIN_LOG_LEVEL=2
