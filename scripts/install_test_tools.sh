#!/usr/bin/env bash
# Installs what the export and page tests check against, into the active Python environment, which has torch already.
# Without these, those tests are skipped.
set -euo pipefail

if ! command -v chromium >/dev/null; then
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends chromium fonts-dejavu-core >/dev/null
fi

torch="torch==$(python -c 'from importlib.metadata import version; print(version("torch"))')"
pip install --quiet "$torch" accelerate==1.16.0 deepspeed==0.20.3 megatron-core==0.16.1 einops pillow
# Without its dependencies: they bring CUDA libraries, and data loaders that no config class calls.
pip install --quiet --no-deps \
    torchtitan==0.4.0 attn-gym==0.0.17 spmd_types==0.3.1 torch_checkpointing==0.1.1 torch_remat==0.2.2
