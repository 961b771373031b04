"""Runs in the environment of speculators: loads an export there, and saves the logits of one draft."""

import json
import sys

import torch
from speculators import SpeculatorModel, SpeculatorModelConfig
from transformers import AutoModelForCausalLM

folder, target, tokens, out = sys.argv[1], sys.argv[2], torch.tensor([json.loads(sys.argv[3])]), sys.argv[4]
config = SpeculatorModelConfig.from_pretrained(folder)
config.transformer_layer_config._attn_implementation = "eager"
model = SpeculatorModel.from_pretrained(folder, config=config)
verifier = AutoModelForCausalLM.from_pretrained(target)

with torch.no_grad():
    streams = verifier(tokens, output_hidden_states=True).hidden_states
    tapped = torch.cat([streams[layer] for layer in model.target_layer_ids], dim=-1)
    steps = []
    model.lm_head.register_forward_hook(lambda _, __, logits: steps.append(logits[0]))
    # The draft starts after 11 tokens, with the target's features at the first 10.
    if config.speculators_model_type == "eagle3":
        model(tapped[:, :-1], tokens[:, 1:], torch.zeros_like(tokens[:, 1:]), ttt_steps=3)
        logits = torch.stack([step[9] for step in steps])
    else:
        anchor = (torch.arange(tokens.shape[1]) == 10)[None]
        model._backbone_forward(tapped, tokens, anchor, streams[-1], torch.zeros_like(tokens), max_anchors=1)
        logits = steps[0][1:4]

borrowed = ("verifier_",) if config.speculators_model_type == "eagle3" else ("verifier_", "embed_tokens.")
names = [name for name in model.state_dict() if not name.startswith(borrowed)]
torch.save({"names": names, "logits": logits}, out)
