"""Where draft tokens come from: the drafter and prompt lookup, and how far each is believed."""
