# shellcheck shell=bash disable=SC2154  # common.sh sets $root.
# Sourced after common.sh: provides a $python that has the tools that write tables, and the wheel.

ensure_venv files
python=$root/build/venv/files/bin/python
install_wheel "$python"
