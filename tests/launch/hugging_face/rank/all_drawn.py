"""Builds each config of configs.json as the scripts do, in memory that starts as NaN, and names what stays so."""

import json
from pathlib import Path

import torch
import training

torch.use_deterministic_algorithms(True)  # fills what would be left empty
training.PLAN.attention, undrawn = "eager", []
for name, config in json.loads(Path("configs.json").read_text()).items():
    Path("config.json").write_text(json.dumps(config))
    with torch.device("meta"):
        model = training.new_model(torch.float32)
    list(training.drawn_layers(model, torch.device("cpu")))
    for key, tensor in (*model.named_parameters(), *model.named_buffers()):
        if tensor.isnan().any() or (tensor.dtype == torch.int64 and (tensor == torch.iinfo(torch.int64).max).any()):
            undrawn.append(f"{name}: {key}")
assert not undrawn, undrawn
