# A published EAGLE-3 head, adapted on one GPU to your prompts (--data) or your fine-tune of its target (--target).
# Never run on a GPU: see --dry-run first.
target: meta-llama/Llama-3.1-8B-Instruct
init_from: RedHatAI/Llama-3.1-8B-Instruct-speculator.eagle3
data:
  rows: 10000
  max_new_tokens: 1024
  batch_size: 48
  validation_prompts: 64
  test_prompts: 64
drafter:
  unroll: 4
train:
  optimizer: adamw
  learning_rate: 5.0e-5  # a head that is already good is made worse by the default
  warmup_steps: 50
  epochs: 2
  batch_tokens: 16384
  micro_batch_tokens: 8192
  chunk_tokens: 1024
  publish: best
