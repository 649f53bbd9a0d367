"""Runs the script that the first argument names. Python puts this folder on its path, so they can import each other."""

import importlib
import sys

if __name__ == "__main__":
    importlib.import_module(sys.argv.pop(1)).main()
