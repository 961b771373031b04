"""Decoding and training on one GPU, compared with the goals, transformers and the GPU's measured limits."""
