"""Continuous batching on the host: which sequences run, and which pages of the KV pool they hold."""
