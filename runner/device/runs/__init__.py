"""The two validation scripts: a list of cases, run by a llama_main here or on a phone."""
