# shellcheck shell=bash disable=SC2154  # common.sh sets $root.
# Sourced after common.sh: provides $server, and a $python that has the wheel and no framework.

server=$root/build/bin/tensorops-server
ensure_venv python
python=$root/build/venv/python/bin/python
install_wheel "$python"
