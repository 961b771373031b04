"""The serving engines, one file each: the format that each loads, and how it is started and measured."""
