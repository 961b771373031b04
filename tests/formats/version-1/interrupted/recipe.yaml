target: target
method: medusa
out: run
data:
  sources: rows.jsonl
  cache_dir: cache
  max_new_tokens: 6
  max_length: 100
  validation_prompts: 1
  test_prompts: 1
train:
  steps: 6
  warmup_steps: 1
  validate_every: 3
  batch_tokens: 64
