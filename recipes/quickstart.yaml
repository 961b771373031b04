# What `make quickstart` runs: no data, two CPU cores, ten minutes.
target: HuggingFaceTB/SmolLM2-135M-Instruct
minutes: 10
data:
  max_new_tokens: 128
