"""The target in stock vLLM servers as the teacher. They return answers, and write hidden states to a shared folder."""
