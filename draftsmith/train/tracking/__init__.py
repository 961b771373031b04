"""What a run tells of its progress: metrics, trackers, callbacks and its learning curve."""
