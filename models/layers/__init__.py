"""The parts that layers are composed of. Each kind's file has its config, weights, ops, saved tensors and rules."""
