target: target
minutes: 5
out: run
data:
  sources: rows.jsonl
  cache_dir: cache
  max_new_tokens: 6
  max_length: 100
  validation_prompts: 1
  test_prompts: 1
train:
  batch_tokens: 48
