"""Publishing a drafter: its model card, and the upload."""
