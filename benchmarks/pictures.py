"""Prompts about pictures that are drawn here: bar charts, shapes and rendered text.

    python -m benchmarks.pictures pictures --rows 400 --seed 0

This writes the pictures into the folder, with `prompts.jsonl`. The questions and the words are model-written.
"""

import argparse
import json
import random
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

SIZE = 384
COLOURS = "red", "green", "blue", "orange", "purple", "yellow", "brown", "pink", "gray", "black"
WORDS = "apples", "river", "winter", "garden", "engine", "market", "planet", "coffee", "bridge", "forest", "window"
QUESTIONS = (
    "Describe this image in detail.",
    "What do you see in this picture? Explain it step by step.",
    "Write a short paragraph about this image.",
    "Explain what the image shows, and what it might be used for.",
    "Describe the colours and the layout of this picture.",
    "Give a detailed caption for a reader who cannot see the image.",
)


def chart(draw: ImageDraw.ImageDraw, rng: random.Random) -> None:
    names, font = rng.sample(WORDS, rng.randint(2, 5)), ImageFont.load_default(16)
    draw.text((20, 8), f"{rng.choice(['Sales', 'Votes', 'Visitors'])} in {rng.randint(1990, 2025)}", "black", font)
    for index, name in enumerate(names):
        left, value = 20 + index * (SIZE - 30) // len(names), rng.randint(5, 99)
        draw.rectangle((left, SIZE - 30 - 3 * value, left + 45, SIZE - 30), rng.choice(COLOURS))
        draw.text((left, SIZE - 26), name, "black", font)
        draw.text((left + 10, SIZE - 50 - 3 * value), str(value), "black", font)


def shapes(draw: ImageDraw.ImageDraw, rng: random.Random) -> None:
    for _ in range(rng.randint(1, 4)):
        circle = rng.randint(70, SIZE - 70), rng.randint(70, SIZE - 70), rng.randint(30, 70)
        draw.regular_polygon(circle, rng.choice([3, 4, 6, 60]), fill=rng.choice(COLOURS))


def text(draw: ImageDraw.ImageDraw, rng: random.Random) -> None:
    lines = [" ".join(rng.sample(WORDS, 2)) for _ in range(rng.randint(1, 4))]
    draw.text((20, 60), "\n".join(lines), rng.choice(COLOURS), ImageFont.load_default(40))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rows", type=int, default=400)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()

    given.folder.mkdir(parents=True)
    rng, rows = random.Random(given.seed), []
    for index in range(given.rows):
        picture, kind = Image.new("RGB", (SIZE, SIZE), "white"), rng.choice([chart, shapes, text])
        kind(ImageDraw.Draw(picture), rng)
        picture.save(given.folder / f"{index}.png")
        rows.append({"image": f"{index}.png", "prompt": rng.choice(QUESTIONS), "category": kind.__name__})
    (given.folder / "prompts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    main()
