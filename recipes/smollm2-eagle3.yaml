# An EAGLE-3 head on a CPU, from no data, in three quarters of an hour.
target: HuggingFaceTB/SmolLM2-135M-Instruct
minutes: 45
data:
  max_new_tokens: 128
  test_prompts: 8
