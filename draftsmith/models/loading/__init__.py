"""From a model's name, or a model in memory, to a frozen target with a known identity."""
