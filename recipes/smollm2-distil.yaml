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
  batch_tokens: 512
  learning_rate: 2.0e-4
  teacher_temperature: 0.5
