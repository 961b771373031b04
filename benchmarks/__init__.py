"""The scripts behind each figure in docs/. Run them from the checkout, as `python -m benchmarks.NAME --help`."""
