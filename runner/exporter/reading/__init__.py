"""A checkpoint's files to tensors: safetensors, pickles, quantized layouts and adapters."""
