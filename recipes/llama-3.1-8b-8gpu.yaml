# A draft model on eight GPUs of 80 GB. Never run on a GPU: see --dry-run --gpus 8 first.
#   accelerate launch --config_file recipes/accelerate/ddp.yaml -m draftsmith train llama-3.1-8b-8gpu
target: meta-llama/Llama-3.1-8B-Instruct
method: draft-model
data:
  rows: 200000
drafter:
  student: meta-llama/Llama-3.2-1B-Instruct
  train_embeddings: true
train:
  loss: lk_hybrid
  epochs: 2
  learning_rate: 5.0e-5  # a student that is already good is made worse by the default
  checkpoint_minutes: 15
