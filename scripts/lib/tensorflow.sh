# shellcheck shell=bash disable=SC2154  # common.sh sets $root.
# Sourced after common.sh: provides $server, and a $python that has TensorFlow and the wheel.

server=$root/build/bin/tensorops-server
ensure_venv bench
python=$root/build/venv/bench/bin/python
install_wheel "$python"
export KERAS_BACKEND=tensorflow TF_CPP_MIN_LOG_LEVEL=2
