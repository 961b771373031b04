# An EAGLE-3 head for a 70B target on eight GPUs of 80 GB: two copies of the target, each split over four of them.
# Never run on a GPU: see --dry-run --gpus 8 first.
#   accelerate launch --config_file recipes/accelerate/ddp.yaml -m draftsmith train llama-3.3-70b-8gpu
target: meta-llama/Llama-3.3-70B-Instruct
loading:
  tensor_parallel_size: 4
data:
  rows: 100000
train:
  epochs: 3
  checkpoint_minutes: 15
