#!/usr/bin/env bash
# Installs what tests/launch/hugging_face trains with, beside the torch and transformers of the active environment.
set -euo pipefail

torch="torch==$(python -c 'from importlib.metadata import version; print(version("torch"))')"
pip install --quiet "$torch" accelerate==1.16.0 deepspeed==0.20.3
pip install --quiet --no-deps peft==0.22.0 bitsandbytes==0.50.2 torchao==0.18.0  # each has its own CPU code
