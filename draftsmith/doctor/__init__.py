"""Checks of the fast paths on this device, and their rates beside its limits. benchmarks/gpu takes the same rates."""
