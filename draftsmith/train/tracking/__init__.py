"""How a run reports its progress: metrics, trackers, callbacks and the learning curve."""
