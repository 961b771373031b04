# An EAGLE-3 head on one GPU of 80 GB. Never run on a GPU: see --dry-run first.
target: Qwen/Qwen3-8B
chat:
  template_args: {enable_thinking: false}
data:
  rows: 50000
  max_new_tokens: 1024
  max_length: 2048
  batch_size: 48
  validation_prompts: 64
  test_prompts: 64
drafter:
  unroll: 4
train:
  vocab_share: 1.0
  epochs: 3
  batch_tokens: 16384
  micro_batch_tokens: 8192
  chunk_tokens: 1024
  learning_rate: 5.0e-4
  warmup_steps: 100
  validate_every: 500
  checkpoint_minutes: 15
