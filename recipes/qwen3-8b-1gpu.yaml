# An EAGLE-3 head on one GPU of 80 GB, for answers without thinking. Never run on a GPU: see --dry-run first.
target: Qwen/Qwen3-8B
chat:
  template_args: {enable_thinking: false}
data:
  rows: 50000
train:
  epochs: 3
  checkpoint_minutes: 15
