"""Folders with the shapes of real models and no weights, from their published configs."""

from pathlib import Path

from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, PreTrainedTokenizerFast

from draftsmith import Recipe
from draftsmith.train.recipe_file import BUNDLED
from tests.data.templates import CHATML

QWEN, LLAMA, LLAMA_70B = "Qwen/Qwen3-8B", "meta-llama/Llama-3.1-8B-Instruct", "meta-llama/Llama-3.3-70B-Instruct"
DEEPSEEK = "deepseek-ai/DeepSeek-V3"
GPU_RECIPES = sorted(path.stem for path in BUNDLED.glob("*.yaml") if "GPU" in path.read_text())

_KEYS = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "head_dim"
_SHAPES = {
    QWEN: ("qwen3", 4096, 12288, 36, 32, 128),
    "Qwen/Qwen3-0.6B": ("qwen3", 1024, 3072, 28, 16, 128),
    "Qwen/Qwen3-32B": ("qwen3", 5120, 25600, 64, 64, 128),
    LLAMA: ("llama", 4096, 14336, 32, 32, 128),
    "meta-llama/Llama-3.2-1B-Instruct": ("llama", 2048, 8192, 16, 32, 64),
    LLAMA_70B: ("llama", 8192, 28672, 80, 64, 128),
    DEEPSEEK: ("deepseek_v3", 7168, 18432, 61, 128),  # Its other sizes are the defaults of its config's class.
}
_FAMILIES = {
    "qwen3": {"vocab_size": 151936, "max_position_embeddings": 40960},
    "llama": {"vocab_size": 128256, "max_position_embeddings": 131072},
    "deepseek_v3": {"vocab_size": 129280, "max_position_embeddings": 163840, "num_key_value_heads": 128}
    | {"quantization_config": {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}},
}


def folder(root: Path, name: str, shards: int = 1) -> str:
    """With `shards`, the layers have the shapes of one rank's share under tensor parallelism."""
    if not (path := root / f"{Path(name).name}-{shards}").exists():
        family, *sizes = _SHAPES[name]
        settings = {"num_key_value_heads": 8} | dict(zip(_KEYS, sizes, strict=False)) | _FAMILIES[family]
        for key in "intermediate_size", "num_attention_heads", "num_key_value_heads":
            settings[key] //= shards
        AutoConfig.for_model(family, **settings, tie_word_embeddings=sizes[0] <= 2048).save_pretrained(path)

        # A draft model's vocabulary ends at the tokenizer's highest id.
        ids = {symbol: index for index, symbol in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
        backend = Tokenizer(models.BPE(ids | {"<|im_end|>": settings["vocab_size"] - 1}, []))
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        template = CHATML + "{# <think> #}" * (family == "qwen3")
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|im_end|>", chat_template=template)
        tokenizer.save_pretrained(path)
    return str(path)


def recipe(root: Path, name: str, **overrides) -> Recipe:
    """A bundled recipe, or none but a model's name. In `overrides`, a double underscore stands for the dot."""
    named = Recipe(target=name) if name in _SHAPES else Recipe.load(name)
    keys = {"target": folder(root, named.target), "out": str(root / "run")}
    if student := named.drafter.get("student"):
        keys["drafter.student"] = folder(root, student)
    return named.with_keys(keys | {key.replace("__", "."): value for key, value in overrides.items()})


def gpus(name: str) -> int:
    """That a bundled recipe is for."""
    return 8 if name.endswith("8gpu") else 1
