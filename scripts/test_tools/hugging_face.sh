#!/usr/bin/env bash
# Installs what tests/launch/hugging_face trains with, beside the torch and transformers of the active environment.
set -euo pipefail

torch="torch==$(python -c 'from importlib.metadata import version; print(version("torch"))')"
pip install --quiet "$torch" accelerate==1.16.0 deepspeed==0.20.3
