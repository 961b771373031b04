"""An OpenAI-compatible server over the decoder."""
