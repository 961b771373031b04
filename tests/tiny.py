"""Tiny random models of real architectures, and transformers' own answers to compare with."""

import json
import os
from dataclasses import replace

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from draftsmith import Recipe
from draftsmith.train.trainee import Trainee
from tests.data.templates import CHATML

DEVICE = os.environ.get("DRAFTSMITH_TEST_DEVICE", "cpu")
VOCABULARY = 258
END = 1
WINDOW = 6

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
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **base | FAMILIES.get(family, {}) | settings))
    for weight in model.parameters():
        weight.data += noise * torch.randn_like(weight)
    model.save_pretrained(folder)
    (tokenizer or byte_tokenizer()).save_pretrained(folder)
    return str(folder)


def stock(name):
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, attn_implementation="eager")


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
    engine = decoder._pairing.engine(slots=1)
    controller = engine.controllers.get(engine.speculation, engine.limits, engine.runner.graph)
    record = controller.record

    def record_given_times(batch, outcome):
        drafting = outcome.steps * draft_seconds * noise()
        verifying = pass_seconds(sum(1 + each.drafted for each in outcome.verdicts)) * noise()
        record(batch, replace(outcome, draft_seconds=drafting, seconds=drafting + verifying))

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
