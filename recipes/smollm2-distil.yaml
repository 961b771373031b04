# An existing small model, aligned to its larger sibling on a CPU.
target: HuggingFaceTB/SmolLM2-360M-Instruct
method: draft-model
minutes: 45
data:
  max_new_tokens: 128
  batch_size: 32
drafter:
  student: HuggingFaceTB/SmolLM2-135M-Instruct
train:
  learning_rate: 5.0e-5  # a student that is already good is made worse by the default
  warmup_steps: 5
