# What `make quickstart` runs: no data, two CPU cores, under a quarter of an hour.
target: HuggingFaceTB/SmolLM2-135M-Instruct
method: medusa
minutes: 13
data:
  max_new_tokens: 128
