# An EAGLE-3 head on one GPU of 80 GB. Never run on a GPU: see --dry-run first.
target: meta-llama/Llama-3.1-8B-Instruct
data:
  rows: 50000
train:
  epochs: 3
  checkpoint_minutes: 15
