# An EAGLE-3 head that llama.cpp serves, in two hours on two CPU cores. Add --data to train for your own prompts.
target: HuggingFaceTB/SmolLM2-1.7B-Instruct
engine: llama.cpp
minutes: 120
data:
  validation_prompts: 24
drafter:
  unroll: 3
