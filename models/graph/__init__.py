"""The vocabulary of a block's graph: ops, their weights and tensors, kernel styles and recompute policies."""
