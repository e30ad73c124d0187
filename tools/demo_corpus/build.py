"""Expand scenes.toml into the demo corpus: python tools/demo_corpus/build.py [FOLDER]"""

import json
import random
import sys
import tomllib
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
SEED = 0
PER_SCENE = {"train": 86, "valid": 4, "test": 4}
MAX_DRAWS = 10_000


def draw(name: str, scene: dict[str, Any], rng: random.Random) -> list[str]:
    """Return one dialogue of the scene, with a random wording for each turn and a random value for each slot."""
    script = [rng.choice(wordings) for wordings in scene["turns"]]
    context = " ".join(script[:-1])
    values: dict[str, str] = {}
    for key, rows in scene["slots"].items():
        slots = key.split("|")
        values.update(zip(slots, rng.choice(rows).split("|"), strict=True))
        # The last turn is the one scored, so a model must never have to guess a value in it.
        if any(f"{{{slot}}}" in script[-1] for slot in slots) and f"{{{slots[0]}}}" not in context:
            raise ValueError(f"scene {name}: the last turn uses {key}, but its context never gives {slots[0]}")
    return [turn.format_map(values) for turn in script]


def draw_unseen(name: str, scene: dict[str, Any], rng: random.Random, seen: set[tuple[str, ...]]) -> list[str]:
    """Return a dialogue with a new context, so that no held-out context can be found in the training set."""
    for _ in range(MAX_DRAWS):
        turns = draw(name, scene, rng)
        if (context := tuple(turns[:-1])) not in seen:
            seen.add(context)
            return turns
    raise ValueError(f"scene {name}: too few distinct contexts; add wordings or slot values")


def main() -> None:
    folder = Path(sys.argv[1]) if len(sys.argv) > 1 else HERE.parents[1] / "configs" / "demo_corpus"
    scenes = tomllib.loads((HERE / "scenes.toml").read_text(encoding="utf-8"))
    rng = random.Random(SEED)
    seen: set[tuple[str, ...]] = set()
    # Scenes take turns, so the first few lines of any split already show a variety of them.
    splits = {
        split: [draw_unseen(name, scene, rng, seen) for _ in range(count) for name, scene in scenes.items()]
        for split, count in PER_SCENE.items()
    }
    folder.mkdir(parents=True, exist_ok=True)
    for split, dialogues in splits.items():
        path = folder / f"{split}.jsonl"
        path.write_text("".join(json.dumps(turns) + "\n" for turns in dialogues), encoding="utf-8", newline="\n")
        print(f"{path}: {len(dialogues)} dialogues")


if __name__ == "__main__":
    main()
