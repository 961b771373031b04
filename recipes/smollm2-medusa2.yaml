# Medusa-2 on a CPU: the heads and a LoRA adapter on the target, trained together. This changes the target's output.
target: HuggingFaceTB/SmolLM2-135M-Instruct
method: medusa
minutes: 45
data:
  max_new_tokens: 128
target_adapter:
  rank: 16
  heads_only_steps: 50
