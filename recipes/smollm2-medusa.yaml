# Medusa heads on a CPU, in half an hour. Add your own prompts with --data.
target: HuggingFaceTB/SmolLM2-135M-Instruct
method: medusa
minutes: 30
