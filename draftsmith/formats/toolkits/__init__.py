"""The formats that are no serving engine's, one file each."""
