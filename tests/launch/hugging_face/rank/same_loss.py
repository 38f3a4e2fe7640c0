"""A user's own script with the printed config: the model that DeepSpeed cut up must compute what the whole one did."""

import json
from pathlib import Path

import deepspeed
import torch
import transformers

deepspeed.init_distributed()
torch.manual_seed(0)
config = transformers.AutoConfig.from_pretrained(".", use_cache=False, initializer_range=0.3)
builder = transformers.AutoModelForPreTraining if config.model_type == "mistral4" else transformers.AutoModelForCausalLM
model, whole = (builder.from_config(config, attn_implementation="eager", dtype=torch.float32) for _ in range(2))
tokens = torch.randint(config.vocab_size, (2, 16))
whole.load_state_dict(model.state_dict())
engine, *_ = deepspeed.initialize(model=model, config=json.loads(Path("ds_config.json").read_text()))
losses = [it(input_ids=tokens, labels=tokens).loss for it in (engine, whole)]
torch.testing.assert_close(*losses, rtol=1e-4, atol=0)
