"""Runs in an environment with vLLM: loads a block drafter into its model class, and saves the logits of one draft.

Its CPU build has no runner for DSpark or DFlash2. So the class is driven from here, with dense attention in place of
the paged kernel. The config, the loader, the layers and the heads are vLLM's own.
"""

import json
import sys
import tempfile

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.distributed import init_distributed_environment, initialize_model_parallel
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader.utils import get_model_architecture, process_weights_after_loading

speculation, target, tokens, out = json.loads(sys.argv[1]), sys.argv[2], json.loads(sys.argv[3]), sys.argv[4]
KNOWN = 10  # the draft starts after 11 tokens, with the target's features at the first 10

VllmConfig._validate_v1_model_runner = lambda _: None
config = EngineArgs(
    target, dtype="float32", enforce_eager=True, max_model_len=64, speculative_config=speculation
).create_engine_config()
draft, verifier = config.speculative_config.draft_model_config, AutoModelForCausalLM.from_pretrained(target)
weights = {"embed_tokens.weight": verifier.model.embed_tokens.weight, "lm_head.weight": verifier.lm_head.weight}
weights |= load_file(f"{speculation['model']}/model.safetensors")


def attend_densely(attention):
    context = []
    attention.impl.do_kv_cache_update = lambda _, keys, values, *__: context.extend([keys, values])

    def forward(*tensors):
        query, *own = (each.unflatten(1, (-1, attention.head_size)) for each in tensors)
        keys, values = (torch.cat(pair).transpose(0, 1) for pair in zip(context, own, strict=True))
        found = torch.nn.functional.scaled_dot_product_attention(query.transpose(0, 1), keys, values, enable_gqa=True)
        return found.transpose(0, 1).flatten(1)

    attention.forward = forward


with set_current_vllm_config(config), torch.no_grad(), tempfile.TemporaryDirectory() as folder:
    init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
    initialize_model_parallel(1, 1)
    model = get_model_architecture(draft)[0](vllm_config=config)
    for weight in model.parameters():  # so that one which the export lacks cannot go unnoticed
        weight.fill_(torch.nan if weight.is_floating_point() else 0)
    model.load_weights(weights.items())
    process_weights_after_loading(model, draft, torch.device("cpu"))
    for layer in model.model.layers:
        attend_densely(layer.self_attn.attn)
    # The CPU build's fused norm of the context's keys is wrong beyond one layer, so each layer's own is applied.
    norms = [layer.self_attn.k_norm for layer in model.model.layers]
    model.model._normalize_context_k = lambda keys: torch.stack([norm(keys[at]) for at, norm in enumerate(norms)])

    keys = {**draft.hf_config.to_dict(), **(getattr(draft.hf_config, "dflash_config", None) or {})}
    streams = verifier(torch.tensor([tokens[:KNOWN]]), output_hidden_states=True).hidden_states
    tapped = torch.cat([streams[layer + 1][0] for layer in keys["target_layer_ids"]], dim=-1)
    model.precompute_and_store_context_kv(model.combine_hidden_states(tapped), torch.arange(KNOWN), torch.arange(KNOWN))
    first = int(not keys.get("sample_from_anchor"))
    block = torch.tensor(
        [tokens[KNOWN]] + [keys["mask_token_id"]] * (speculation["num_speculative_tokens"] + first - 1)
    )
    states, previous = model(block, KNOWN + torch.arange(len(block)))[first:], torch.tensor(tokens[KNOWN : KNOWN + 3])

    if speculation["method"] == "dspark":
        codes = model.markov_embed(previous)
        result = {"logits": model.compute_draft_logits(states[:3]) + model.markov_bias(codes)}
        if model.model.confidence_head:
            result["confidence"] = model.compute_confidence(states[:3], codes)
    else:
        candidates, unary = (each[:3, None] for each in model.compute_candidates(states))
        scores = model.model.candidate_selector(candidates, unary, states[:3, None], previous)
        result = {"candidates": candidates[:, 0], "logits": scores[:, 0, 0]}
torch.save(result, out)
