"""The model that train.py partitions as it builds it must learn as a whole copy does, on every rank's data."""

import json
from pathlib import Path

import deepspeed
import torch
import train
import training

deepspeed.init_distributed()
torch.manual_seed(0)
config = json.loads(Path("ds_config.json").read_text()) | {"gradient_accumulation_steps": 1, "gradient_clipping": 0}
config["optimizer"]["params"]["lr"] = 0.01
whole, model = training.new_model(torch.float32), train.build_model(config, torch.device("cpu"))
with deepspeed.zero.GatheredParameters(list(model.parameters())):
    whole.load_state_dict(model.state_dict())
engine, *_ = deepspeed.initialize(model=model, config=config)
optimizer = torch.optim.AdamW(whole.parameters(), 0.01)
tokens = torch.randint(256, (2, 2, 16), generator=torch.Generator().manual_seed(0))
replica = torch.distributed.get_rank() // training.PLAN.tp
for _ in range(3):
    loss = engine(input_ids=tokens[replica], labels=tokens[replica]).loss
    losses = torch.stack([whole(input_ids=it, labels=it).loss for it in tokens])
    torch.testing.assert_close(loss, losses[replica], rtol=1e-4, atol=0)
    engine.backward(loss)
    engine.step()
    losses.mean().backward()
    optimizer.step()
    optimizer.zero_grad()
