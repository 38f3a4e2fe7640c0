"""How a step is spread over GPUs, whatever the model."""
