#!/usr/bin/env bash
# Unpacks what tests/launch/test_megatron.py runs, under the active environment but apart from its site-packages.
set -euo pipefail

target="$(python -c 'import sys; print(sys.prefix)')/frameworks"
unpack() {
    # The wheels ask for Python 3.12 and bring CUDA libraries. Their Python code runs on 3.11, and without those.
    pip install --quiet --upgrade --no-deps --only-binary=:all: --python-version 3.12 --ignore-requires-python \
        --platform manylinux_2_28_x86_64 --target "$target/$1" "$2"
}
pip install --quiet einops
pip install --quiet --no-deps triton
unpack megatron megatron-core==0.21.0
# Its Python source alone. The tests run its choice of an attention backend; Megatron must not find it.
unpack transformer_engine transformer-engine==2.17.1
