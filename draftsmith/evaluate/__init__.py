"""Measuring a drafter on held-out prompts."""
