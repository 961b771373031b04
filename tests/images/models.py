"""Tiny random models that take images, with their real processors, and pictures drawn by code."""

import base64
import io
import json
from pathlib import Path

import torch
import transformers
from PIL import Image, ImageDraw
from transformers import AutoConfig, AutoModelForImageTextToText

from draftsmith.models.loading.processor import processor_for
from tests import tiny

TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{% if message.content is string %}"
    "{{ message.content }}{% else %}{% for part in message.content %}{{ part.text or 'IMAGE' }}"
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_QWEN = {
    "tokens": {
        "image_token": "<|image_pad|>",
        "vision_start_token": "<|vision_start|>",
        "vision_end_token": "<|vision_end|>",
        "video_token": "<|video_pad|>",
    },
    "printed": "<|vision_start|><|image_pad|><|vision_end|>",
    "tower": {
        "hidden_size": 16,
        "intermediate_size": 16,
        "depth": 2,
        "num_heads": 2,
        "out_hidden_size": 32,
        "patch_size": 4,
        "num_position_embeddings": 16,
    },
    "images": {
        "image_processor_type": "Qwen2VLImageProcessor",
        "patch_size": 4,
        "size": {"shortest_edge": 64, "longest_edge": 2000},
    },
}
_ROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_interleaved": True}
FAMILIES = {
    "qwen3_vl": _QWEN
    | {
        "text": {"rope_parameters": _ROPE | {"mrope_section": [4, 2, 2]}},
        "tower": _QWEN["tower"] | {"deepstack_visual_indexes": [0, 1]},
    },
    "qwen3_5": _QWEN
    | {"text": {"rope_parameters": _ROPE | {"mrope_section": [2, 1, 1], "partial_rotary_factor": 0.5}}},
    "gemma3": {
        "tokens": {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"},
        "printed": "<start_of_image>",
        "tower": {"image_size": 32, "patch_size": 4},
        "model": {"mm_tokens_per_image": 16},
        "images": {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 32, "width": 32}},
        "processor": {"image_seq_length": 16},
    },
    "mistral3": {
        "tokens": {"image_token": "[IMG]", "image_break_token": "[IMG_BREAK]", "image_end_token": "[IMG_END]"},
        "printed": "[IMG]",
        "text": {"sliding_window": None},
        "tower": {"patch_size": 4, "image_size": 64},
        "images": {"image_processor_type": "PixtralImageProcessor", "patch_size": 4, "size": {"longest_edge": 48}},
        "processor": {"patch_size": 4, "spatial_merge_size": 2},
    },
}


def build(folder, family):
    spec, tokenizer = FAMILIES[family], tiny.byte_tokenizer(TEMPLATE.replace("IMAGE", FAMILIES[family]["printed"]))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer.backend_tokenizer,
        chat_template=tokenizer.chat_template,
        extra_special_tokens=spec["tokens"],
        **tokenizer.special_tokens_map,
    )
    tiny.build(
        folder,
        family,
        tokenizer=tokenizer,
        vocab_size=len(tokenizer),
        max_position_embeddings=1024,
        **spec.get("text", {}),
    )
    config = json.loads((Path(folder) / "config.json").read_text())
    ids = {f"{name}_id": tokenizer.convert_tokens_to_ids(token) for name, token in spec["tokens"].items()}
    config = {key: value for key, value in config.items() if not key.endswith("_token_index")}
    config |= {key: value for key, value in ids.items() if key in config} | spec.get("model", {})
    config |= {} if "image_token_id" in config else {"image_token_index": ids["image_token_id"]}
    config["vision_config"] |= spec["tower"] | {"initializer_range": 0.2}
    model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(**config))
    for weight in model.parameters():  # Gemma's projector begins at zero.
        weight.data += 0.05 * torch.randn_like(weight)
    for name, weight in model.named_parameters():  # The pictures must matter to the answer.
        weight.data *= 10 if "merger.linear_fc2.weight" in name else 1
    # A special token in an answer would stand for an image in the next pass of transformers.
    model.generation_config.suppress_tokens = [0, *ids.values()]
    model.save_pretrained(folder)
    (Path(folder) / "preprocessor_config.json").write_text(json.dumps(spec["images"]))
    (Path(folder) / "processor_config.json").write_text(json.dumps(spec.get("processor", {})))
    return str(folder)


def picture(seed=0, size=(40, 24)):
    image = Image.new("RGB", size, (seed * 50 % 256, 200, seed * 7 % 256))
    ImageDraw.Draw(image).ellipse((seed % 9, 2, 20 + seed % 13, 20), "red")
    return image


def png(image):
    image.save(saved := io.BytesIO(), "PNG")
    return saved.getvalue()


def data_url(image):
    return f"data:image/png;base64,{base64.b64encode(png(image)).decode()}"


def asking(text, *images):
    """A question with each image after a few words."""
    parts = [part for image in images for part in ({"type": "text", "text": "See"}, {"type": "image", "image": image})]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]


def stock_inputs(name, messages, **arguments):
    stock = processor_for(name, AutoConfig.from_pretrained(name), False)._stock
    text = stock.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    parts = [part for message in messages if isinstance(message["content"], list) for part in message["content"]]
    images = [part["image"] for part in parts if "image" in part] or None
    return stock(images=images, text=[text], add_special_tokens=False, return_tensors="pt", **arguments)


def stock_answer(name, messages, length, **arguments):
    inputs = stock_inputs(name, messages, **arguments)
    output = tiny.stock(name).generate(**inputs, max_new_tokens=length, do_sample=False)
    return output[0, inputs["input_ids"].shape[1] :].tolist()
