"""The blocks that layers are made of. Each declares its tensors, its smoothing, its state and its forward pass."""
