"""The recipe, the one training loop, its losses and its checkpoints."""
