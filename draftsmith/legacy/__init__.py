"""Reads and migrates what earlier format versions stored. Nothing is written in those versions any more."""
