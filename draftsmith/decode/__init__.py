"""Speculative decoding: the round loop, draft trees, verification and sampling."""
