"""Turning a run's corpus into the packed batches of each step."""
