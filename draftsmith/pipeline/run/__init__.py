"""A training run. `phases.py` drives it from start to end, and each of the longer phases has its own file."""
