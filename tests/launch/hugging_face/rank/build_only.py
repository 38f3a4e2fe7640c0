"""Builds the model as DeepSpeed's train.py does, and says how much of it this rank stores before the engine starts."""

import json
from pathlib import Path

import deepspeed
import torch
import train
from observer import local

deepspeed.init_distributed()
model = train.build_model(json.loads(Path("ds_config.json").read_text()), torch.device("cpu"))
print("stored_bytes", sum(local(parameter).untyped_storage().nbytes() for parameter in model.parameters()))
