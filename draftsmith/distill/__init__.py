"""What the target provides for training: its own prompts, its answers, their features, and students cut from it."""
