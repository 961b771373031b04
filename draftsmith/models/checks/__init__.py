"""The trials that a model and each of its fast paths must pass when it is loaded."""
