"""The only code that touches the insides of a transformers model."""
