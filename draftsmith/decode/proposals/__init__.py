"""Where draft tokens come from: the drafter, prompt lookup, and the calibration of their probabilities."""
