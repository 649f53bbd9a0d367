"""The desktop's half of `llama-main check`: whether a model works here, and how close it is to its checkpoint."""
