# shellcheck shell=bash disable=SC2154  # common.sh sets $root.
# Sourced after common.sh: provides a $python that has the wheel and no framework.

ensure_venv python
python=$root/build/venv/python/bin/python
install_wheel "$python"
