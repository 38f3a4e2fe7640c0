"""A model as blocks, each with its weights, its ops and the tensors that it saves."""
