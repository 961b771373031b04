"""The release's number, which stored drafters and results record."""

__version__ = "0.2.0"
