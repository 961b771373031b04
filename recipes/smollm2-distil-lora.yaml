# The same student trained through LoRA, a quarter of the time on its own sequences.
target: HuggingFaceTB/SmolLM2-360M-Instruct
method: draft-model
minutes: 45
data:
  max_new_tokens: 128
  batch_size: 32
drafter:
  student: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {rank: 16}
train:
  loss: js
  on_policy: 0.25
  learning_rate: 5.0e-4
