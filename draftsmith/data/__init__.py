"""Users' files -> conversations -> token ids and loss masks."""
