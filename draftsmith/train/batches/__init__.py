"""From a run's corpus to the packed batches of each step."""
