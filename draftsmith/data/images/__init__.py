"""Images in prompts: reading them, and the tokens that stand for them."""
