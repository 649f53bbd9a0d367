"""The names of files that both the exporter and `sources` know."""

PROGRAM = "model.pte"  # in an export's folder
MODULES = "modules.json"  # of sentence-transformers

# The files that hold the weights, or list their shards. The first that a folder has is the one.
WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
