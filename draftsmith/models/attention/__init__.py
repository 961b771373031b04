"""Attention over packed sequences and draft trees, and the paged KV pool that it reads."""
