"""Training the drafter in service on new traffic, and promoting the result if it is better."""
