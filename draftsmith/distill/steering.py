"""The openings that steer self-written prompts.

Left alone, a chat model mostly asks itself short questions in English, and its drafter is then weak on everything
else. So most prompts are given their first words, and the target writes the rest. These openings are model-written.
"""

import random
from dataclasses import dataclass


@dataclass(frozen=True)
class Topic:
    share: float
    tokens: int  # The target may add this many tokens to the opening.
    openings: tuple[str, ...]


_LANGUAGES = "French", "German", "Spanish", "Italian", "Portuguese", "Chinese"
_FIRST_WORDS = (
    ("Le", "Nous avons", "Il y a"),
    ("Die", "Wir haben", "Es gibt"),
    ("El", "Los vecinos", "Hay"),
    ("La città", "Abbiamo", "Ieri"),
    ("O governo", "Nós temos", "Ontem"),
    ("我们", "今天", "这个"),
)
_DOCUMENTS = "article", "news story", "report", "email", "encyclopedia entry", "story"

UNSTEERED = Topic(0.3, 96, ("",))
TOPICS = {
    "anything": UNSTEERED,
    "code": Topic(
        0.1,
        96,
        (
            "Write a Python function that",
            "Write a JavaScript function to",
            "Write an SQL query that",
            "Implement a class in Java that",
            "Find the bug in this code and fix it:\n\n```python\ndef",
            "Explain what this program does:\n\n```c\n#include",
        ),
    ),
    "maths": Topic(
        0.15,
        80,
        (
            "Solve this step by step: A",
            "Work out the answer and show how. There are",
            "A shop sells",
            "Every week,",
            "Maria has",
            "Find the value of",
            "What is the probability that",
        ),
    ),
    "summaries": Topic(
        0.15,
        192,
        tuple(
            f"{task} {document}.\n\n"
            for task in ("Summarize the following", "Give the main points of this", "Shorten this")
            for document in _DOCUMENTS
        ),
    ),
    "questions on a text": Topic(
        0.1,
        192,
        (
            "Read the passage and answer the question at its end.\n\nPassage:",
            "Using only the text below, say who did what, and when.\n\n",
            "Extract the names, places and dates from this text.\n\n",
            "Correct the grammar of this paragraph.\n\n",
        ),
    ),
    "translation": Topic(
        0.06,
        48,
        tuple(
            f"Put this {language} sentence into English: {words}"
            for language, starts in zip(_LANGUAGES, _FIRST_WORDS, strict=True)
            for words in starts
        )
        + tuple(f"Translate the following into {language}:" for language in _LANGUAGES),
    ),
    "other languages": Topic(0.04, 48, ("Quelle est", "Wie kann ich", "¿Cómo", "Perché", "Qual é", "请问")),
    "writing and facts": Topic(
        0.1, 48, ("Write a", "Compose a", "Pretend that you are", "Who", "When did", "Where is", "Explain why")
    ),
}


def choose_opening(seed: int) -> tuple[str, int]:
    """Return a prompt's first words, and how many tokens the target may add to them."""
    draws = random.Random(seed)
    (topic,) = draws.choices(list(TOPICS.values()), [topic.share for topic in TOPICS.values()])
    return draws.choice(topic.openings), topic.tokens
