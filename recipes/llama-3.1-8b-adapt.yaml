# A published EAGLE-3 head, adapted on one GPU to your prompts (--data) or your fine-tune of its target (--target).
# Never run on a GPU: see --dry-run first.
target: meta-llama/Llama-3.1-8B-Instruct
init_from: RedHatAI/Llama-3.1-8B-Instruct-speculator.eagle3
data:
  rows: 10000
drafter:
  unroll: 4
train:
  optimizer: adamw
  learning_rate: 5.0e-5  # a head that is already good is made worse by the default
  epochs: 2
  publish: best
