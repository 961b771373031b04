# A draft model on eight GPUs of 80 GB. Never run on a GPU: see --dry-run --gpus 8 first.
#   accelerate launch --config_file recipes/accelerate/ddp.yaml -m draftsmith train qwen3-8b-8gpu
target: Qwen/Qwen3-8B
method: draft-model
chat:
  template_args: {enable_thinking: false}
data:
  rows: 200000
drafter:
  student: Qwen/Qwen3-0.6B
  train_embeddings: true
train:
  loss: lk_hybrid
  epochs: 2
  learning_rate: 5.0e-5  # a student that is already good is made worse by the default
  checkpoint_minutes: 15
