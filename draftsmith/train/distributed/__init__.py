"""The ranks of a run, and what happens when one of them fails."""
