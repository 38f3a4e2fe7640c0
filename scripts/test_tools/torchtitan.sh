#!/usr/bin/env bash
# Builds torchtitan's own environment in torchtitan/ under the active one: it needs a newer torch than the other tests.
# The torch is conda-forge's CPU build, so this needs micromamba.
set -euo pipefail

prefix="$(python -c 'import sys; print(sys.prefix)')/torchtitan"
stamp="$prefix/built-by.sh"
if cmp -s "$0" "$stamp"; then
    exit 0
fi
if ! command -v micromamba >/dev/null; then
    echo "micromamba is not installed, so torchtitan's launch tests cannot run." >&2
    [ -z "${CI:-}" ]
    exit
fi

rm -rf "$prefix"
micromamba create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge \
    python=3.13 pytorch-cpu=2.14.1 pip
install=("$prefix/bin/python" -m pip install --quiet --root-user-action ignore)
"${install[@]}" grain==0.2.18 datasets==4.7.0 'pyarrow<26' tokenizers==0.23.3 renderers==0.1.12 \
    einops pillow safetensors tensorboard tyro
# Without their dependencies, which bring CUDA libraries. torchtitan imports with attn-gym whole or absent.
"${install[@]}" --no-deps \
    torchtitan==0.4.0 spmd_types==0.3.1 torch_checkpointing==0.1.1 torch_remat==0.2.2
cp "$0" "$stamp"
