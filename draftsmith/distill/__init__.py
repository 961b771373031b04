"""What the target teaches: its own prompts, its answers and their features, and students cut from it."""
