"""Decoding and training on one GPU, beside the goals, transformers and the card's measured limits."""
