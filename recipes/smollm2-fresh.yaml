# A two-layer draft model from random weights and the target's embeddings, on a CPU.
target: HuggingFaceTB/SmolLM2-135M-Instruct
method: draft-model
minutes: 30
drafter:
  student: fresh
  layers: 2
train:
  batch_tokens: 512
  learning_rate: 1.0e-3
