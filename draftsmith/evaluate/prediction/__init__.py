"""Predicts an engine's speedup from measured acceptance and the cost of a round."""
