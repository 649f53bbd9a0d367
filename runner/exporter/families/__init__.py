"""From config.json to an architecture: a module for each maker's families, over the layout in llama.py."""
