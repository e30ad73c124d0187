import json

from support import letter_store, write_splits

from jaxdialog import evaluation
from jaxdialog.types import Dialogue

TRAIN = [["ab", "cd", "e"], ["ab", "", "cdefg"], ["alone"], ["x" * 20, "y"]]
HELD_OUT = [["AB!", "c d", "E"], ["new", "ab", "cd"], ["q", "r"], ["s", "t"]]
SETTINGS = {"data.tokenizer": "char", "data.max_context": 10, "data.max_reply": 4, "loss.context_weight": 0.5}


def test_counts_cuts_planted_duplicates_and_weights(tmp_path, succeeds):
    settings = SETTINGS | {"data.path": write_splits(tmp_path / "data", TRAIN, HELD_OUT)}
    command = ["inspect", "--config=custom:small", *(f"--config.{key}={value}" for key, value in settings.items())]
    found = json.loads(succeeds(*command, "--json").out)
    train = found["splits"]["train"]
    assert (train["dialogues"], train["replies"], train["tokens"]) == (3, 4, 8 + 9 + 23)
    assert (train["cut_replies"], train["cut_contexts"], train["reply_tokens"]["max"]) == (1, 1, 5)
    assert found["dropped"] == {"empty turns": 1, "dialogues without a reply": 1}
    assert found["overlap"]["test"] == {"dialogues": 1 / 4, "pairs": 3 / 6}
    weighted = [(each["token"], each["weight"]) for each in found["example"]]
    assert weighted == [("x", 0), *[("x", 0.5)] * 8, ("<eot>", 0.5), ("y", 1), ("<eot>", 1)]
    assert "  0.5  x|x|x|x|x|x|x|x|<eot>\n    1  y|<eot>\n" in succeeds(*command).out


def test_shared_references_make_one_example_of_all_replies_to_a_post():
    store = letter_store(Dialogue(pair) for pair in [("p", "a"), ("q", "b"), ("p", "c")])
    shared = [(context.turns, references) for context, references in evaluation.examples(store, "last", "shared")]
    assert shared == [(("p",), ["a", "c"]), (("q",), ["b"])] and len(evaluation.examples(store, "last")) == 3
