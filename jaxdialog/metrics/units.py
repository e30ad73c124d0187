"""What counts as one token when text is scored. Never a model's subwords."""

import re
from collections.abc import Callable

_HAN_AND_KANA = "\u3040-\u30ff\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"
_LETTERS = rf"(?:[^\W{_HAN_AND_KANA}]|[\u0300-\u036f])+"
_RAW_TOKEN = re.compile(rf"{_LETTERS}(?:['’]{_LETTERS})*|\S")

SPLITTERS: dict[str, Callable[[str], list[str]]] = {
    "word": lambda text: text.lower().split(),  # for corpora that come tokenised
    "char": lambda text: list("".join(text.split())),
    "raw": lambda text: _RAW_TOKEN.findall(text.lower()),  # words, single hanzi and punctuation marks
}
