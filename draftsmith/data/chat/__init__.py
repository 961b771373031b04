"""From rows to token ids through the target's chat template, and from its answers back to messages."""
