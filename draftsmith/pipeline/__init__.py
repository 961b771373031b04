"""What the commands do from start to end: training, evaluating, sweeping, estimating and exporting."""
