"""Checking the fast paths on this device, and timing them against its limits. benchmarks/gpu uses the same timings."""
