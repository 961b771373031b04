"""The tensor names and config keys that several formats share."""
