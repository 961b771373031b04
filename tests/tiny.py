"""Tiny random models of real architectures, and transformers' own answers to compare with."""

import json
import os
from dataclasses import replace

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, PreTrainedTokenizerFast

from draftsmith import Recipe, heads
from draftsmith.models.loading.multimodal import auto_class
from draftsmith.train.trainee import Trainee
from tests.data.templates import CHATML

DEVICE = os.environ.get("DRAFTSMITH_TEST_DEVICE", "cpu")
VOCABULARY = 258
END = 1
WINDOW = 6
HEADS = [method for method in heads.HEADS if method != "native-mtp"]  # which any target can have

FAMILIES = {
    "llama": {},
    "qwen2": {},
    "qwen3": {"head_dim": 16},
    "mistral": {"sliding_window": WINDOW},
    "gemma": {"head_dim": 8},
    "gemma2": {"head_dim": 8, "sliding_window": WINDOW, "attn_logit_softcapping": 1.0, "final_logit_softcapping": 3.0},
    "gemma3_text": {
        "head_dim": 8,
        "sliding_window": WINDOW,
        "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    },
    "phi3": {},
    "gpt_neox": {},
    "gpt2": {},
    "granite": {"logits_scaling": 4.0},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "phimoe": {"num_local_experts": 4, "sliding_window": WINDOW},  # leaves its window to the mask
    "gpt_oss": {"head_dim": 8, "num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": WINDOW},  # sinks
    "deepseek_v3": {  # latent attention, whose keys are larger than its values
        "num_key_value_heads": 4,
        "q_lora_rank": 16,
        "kv_lora_rank": 16,
        "qk_nope_head_dim": 8,
        "qk_rope_head_dim": 4,
        "v_head_dim": 6,
        "first_k_dense_replace": 3,
    },
}

_MIXED = ["linear_attention", "full_attention", "linear_attention"]
_DELTA = {"linear_key_head_dim": 8, "linear_value_head_dim": 4, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
_DELTA |= {"layer_types": _MIXED, "head_dim": 16}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_d_state": 4, "mamba_chunk_size": 8, "mamba_n_groups": 2}
HYBRIDS = {
    "qwen3_5_text": _DELTA,  # Gated DeltaNet
    "qwen3_next": _DELTA | _EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 16},
    "kimi_linear": _EXPERTS  # KDA, beside latent attention
    | {"layer_types": _MIXED, "num_key_value_heads": 4, "linear_head_dim": 8, "linear_num_heads": 2}
    | {"kv_lora_rank": 16, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 8, "num_local_experts": 4},
    "nemotron_h": {"layers_block_type": ["mamba", "attention", "mlp", "mamba"], "num_hidden_layers": 4, "head_dim": 8}
    | {"mamba_num_heads": 8, "mamba_head_dim": 8, "ssm_state_size": 4, "n_groups": 2, "chunk_size": 8},  # Mamba-2
    "granitemoehybrid": _MAMBA | {"layer_types": _MIXED, "num_local_experts": 0, "shared_intermediate_size": 32},
    "falcon_h1": _MAMBA | {"mamba_d_ssm": 64},  # attention and Mamba-2 side by side in each layer
    "lfm2": {"layer_types": ["conv", "full_attention", "conv"]},
}
FAMILIES |= HYBRIDS | {
    "llama4_text": {"head_dim": 8, "attention_chunk_size": WINDOW, "floor_scale": 4, "attn_scale": 0.5}
    | {"no_rope_layers": [1, 0, 1], "num_local_experts": 2, "intermediate_size_mlp": 48},
    "gemma4_text": {"head_dim": 8, "global_head_dim": 16, "sliding_window": WINDOW, "num_hidden_layers": 4}
    | {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_kv_shared_layers": 2}
    | {"vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 8},
}
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_TOWER = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 32}
# The family of the language model, and the settings of the vision tower.
MULTIMODAL = {
    "gemma3": ("gemma3_text", _TOWER | {"image_size": 32, "patch_size": 2}),
    "gemma4": ("gemma4_text", _TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 16}),
    "llama4": ("llama4_text", _TOWER | dict.fromkeys(["vision_output_dim", "projector_input_dim"], 16)),
    "mistral3": ("mistral", _TOWER | {"model_type": "pixtral"}),
    "qwen3_5": ("qwen3_5_text", _QWEN_TOWER),
    "qwen3_vl": ("qwen3_vl_text", _QWEN_TOWER | {"deepstack_visual_indexes": [0]}),
}
_SETTINGS = FAMILIES | {"qwen3_vl_text": {"head_dim": 16}}


def byte_tokenizer(template=CHATML, extra=()):
    symbols = ["<|im_start|>", "<|im_end|>", *sorted(pre_tokenizers.ByteLevel.alphabet()), *extra]
    backend = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<|im_start|>", eos_token="<|im_end|>", chat_template=template
    )


def build(folder, family="llama", seed=0, noise=0.0, tokenizer=None, **settings):
    """Save a model and its tokenizer. With `noise` it is a near copy, which makes a good but imperfect drafter."""
    base = {
        "vocab_size": VOCABULARY,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 3,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 256,
        "initializer_range": 0.2,  # large enough for the context to matter
        "bos_token_id": 0,
        "eos_token_id": END,
        "pad_token_id": END,
    }
    torch.manual_seed(seed)
    text, tower = MULTIMODAL.get(family, (family, None))
    config = AutoConfig.for_model(text, **base | _SETTINGS.get(text, {}) | settings)
    if tower:
        config = AutoConfig.for_model(family, text_config=config.to_dict(), vision_config=dict(tower))
    model = auto_class(config).from_config(config)
    for weight in model.parameters():
        weight.data += noise * torch.randn_like(weight)
    model.save_pretrained(folder)
    tokenizer = tokenizer or byte_tokenizer()
    if settings.get("eos_token_id") == VOCABULARY:  # a model that never ends, which a chat's own token would make it do
        tokenizer.eos_token = None
    tokenizer.save_pretrained(folder)
    return str(folder)


def terse(folder, **settings):
    """A random model that ends its answers within a few dozen tokens, and opens no turn inside one."""
    model = stock(build(folder, **settings))
    rows = model.lm_head.weight.data
    rows[0], rows[END] = 0, 3 * rows[END]
    model.save_pretrained(folder)
    return str(folder)


def taught(folder, tokenizer, examples):
    """A model that knows the supervised tokens of these examples by heart."""
    ends = tokenizer.convert_tokens_to_ids([tokenizer.eos_token])
    settings = {"vocab_size": len(tokenizer), "eos_token_id": sorted({*ends, *(each.tokens[-1] for each in examples)})}
    settings |= {"hidden_size": 64, "num_hidden_layers": 2, "initializer_range": 0.05, "max_position_embeddings": 1024}
    model = stock(build(folder, tokenizer=tokenizer, **settings))
    optimizer, loss = torch.optim.Adam(model.parameters(), 5e-3), 1.0
    pairs = [(torch.tensor([each.tokens]), torch.tensor([each.mask])) for each in examples]
    for _ in range(600):
        optimizer.zero_grad()
        (loss := sum(model(ids, labels=ids.masked_fill(~mask, -100)).loss for ids, mask in pairs)).backward()
        optimizer.step()
        if loss < 0.02:
            break
    model.save_pretrained(folder)
    return str(folder)


def stock(name):
    return auto_class(AutoConfig.from_pretrained(name)).from_pretrained(
        name, dtype=torch.float32, attn_implementation="eager"
    )


def greedy(model, prompt, length, **options):
    ids = torch.tensor([prompt])
    output = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=length, do_sample=False, **options)
    return output[0, len(prompt) :].tolist()


def random_tokens(length, seed=0):
    return torch.randint(2, VOCABULARY, [length], generator=torch.Generator().manual_seed(seed)).tolist()


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def questions(count):
    return [{"prompt": f"{index} {'?' * (index % 7)}", "category": "ab"[index % 2]} for index in range(count)]


def recipe(target, out, **overrides):
    """A run of a second or so. In `overrides`, a double underscore stands for the dot."""
    keys = {
        "target": target,
        "out": str(out),
        "method": "medusa",
        "data.rows": 12,
        "data.steer_prompts": False,  # a byte tokenizer would spend the whole context on an opening
        "data.self_written": 0,
        "data.max_new_tokens": 12,
        "data.max_length": 64,
        "data.validation_prompts": 2,
        "data.test_prompts": 2,
        "train.steps": 6,
        "train.batch_tokens": 128,
        "train.warmup_steps": 1,
    }
    return Recipe.load(None, keys | {key.replace("__", "."): value for key, value in overrides.items()})


def fix_costs(decoder, pass_seconds, draft_seconds=0.0, noise=lambda: 1.0):
    """Give the decoder's controller a machine whose times are these, whatever the clock says."""
    engine = decoder._pair.engine(slots=1)
    controller = engine.controllers.get(engine.speculation, engine.limits, engine.runner.graph)
    record = controller.record

    def record_given_times(batch, outcome):
        drafting = outcome.steps * draft_seconds * noise()
        verifying = pass_seconds(sum(1 + each.drafted for each in outcome.verdicts)) * noise()
        record(batch, replace(outcome, draft_seconds=drafting, seconds=drafting + verifying, catch_up_seconds=0.0))

    controller.record = record_given_times


def random_head(target, folder, method, **options):
    """Save an untrained drafter whose every weight is random, so that none can go missing unnoticed."""
    trainee = Trainee(recipe(target.identity.id, folder, method=method, drafter=options), target)
    for weight in trainee.trained().values():
        weight.data += 0.05 * torch.randn_like(weight)
    trainee.save(folder)
    return folder


def metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
