"""Faster ways to compute what a stock model computes. `checks/` holds each of them to the stock result."""
