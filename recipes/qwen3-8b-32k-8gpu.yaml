# An EAGLE-3 head for your long conversations (--data), with thinking, on eight GPUs of 80 GB.
# Never run on a GPU: see --dry-run --gpus 8 first.
#   accelerate launch --config_file recipes/accelerate/ddp.yaml -m draftsmith train qwen3-8b-32k-8gpu --data chats.jsonl
target: Qwen/Qwen3-8B
data:
  max_new_tokens: 8192
  max_length: 32768
train:
  epochs: 2
  checkpoint_minutes: 15
