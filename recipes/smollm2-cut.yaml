# A draft model cut from six of the target's layers, on a CPU.
target: HuggingFaceTB/SmolLM2-135M-Instruct
method: draft-model
minutes: 30
drafter:
  student: cut
  layers: 6
train:
  batch_tokens: 512
  learning_rate: 1.0e-3
