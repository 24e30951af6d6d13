# shellcheck shell=bash disable=SC2154  # common.sh sets $root.
# Sourced after common.sh: provides a $python that has PyTorch and the wheel.

# Settings meant for a real server must reach neither this one nor its client.
unset "${!TENSOROPS_@}"

# PyPI's PyTorch would bring gigabytes of CUDA libraries.
ensure_conda "$root/build/tools/pytorch" python=3.11 pytorch-cpu=2.13 numpy grpcio protobuf pip
python=$root/build/tools/pytorch/bin/python
install_wheel "$python"
