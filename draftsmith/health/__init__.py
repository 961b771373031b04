"""Watching a drafter in a live engine: what to expect of it, and whether the counters bear that out."""
