# A draft model on eight GPUs of 80 GB. Never run on a GPU: see --dry-run first.
#   accelerate launch --config_file recipes/accelerate/fsdp2.yaml -m draftsmith train llama-3.1-8b-8gpu
target: meta-llama/Llama-3.1-8B-Instruct
method: draft-model
data:
  rows: 200000
  max_new_tokens: 1024
  max_length: 2048
  batch_size: 96
  validation_prompts: 64
  test_prompts: 64
drafter:
  student: meta-llama/Llama-3.2-1B-Instruct
  train_embeddings: true
train:
  loss: lk_hybrid
  epochs: 2
  batch_tokens: 131072
  micro_batch_tokens: 8192
  chunk_tokens: 1024
  learning_rate: 5.0e-5
  warmup_steps: 100
  gradient_checkpointing: true
  validate_every: 500
  checkpoint_minutes: 15
