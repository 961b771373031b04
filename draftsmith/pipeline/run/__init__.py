"""A training run. `phases.py` tells it from start to end, and each longer phase has a file beside it."""
