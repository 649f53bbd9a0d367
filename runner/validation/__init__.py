"""Finds out whether a model will work, here and under ExecuTorch's C++ runner on a phone."""
