"""What `verify` runs in its own process, here under the observer."""

import json
import sys
from dataclasses import asdict
from pathlib import Path

import torch

from meshplan.kernels.verify.rank import measure_folder

if "deepspeed" in sys.modules:  # the forker has imported it already, so it has bound the real collectives
    sys.modules["deepspeed.comm.comm"].cdb = None
result = measure_folder(Path.cwd(), torch.device("cpu"), lambda *_: None)
Path("result.json").write_text(json.dumps(asdict(result)))
