"""What is worked out before a run spends anything: its defaults, its memory and its time."""
