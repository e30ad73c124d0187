"""Every setting of a run, as frozen dataclasses that check their own values."""

import codecs
import dataclasses
import math
import types
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from jaxdialog import paths
from jaxdialog.errors import UserError, suggestion

DTYPES = ("auto", "bfloat16", "float32")
INT8 = "int8"  # for inference, beside those
DOCUMENTS = "documents"  # the data.format of pre-training
RESERVED_IDS = 256 + 3  # of a vocabulary: the bytes, the marker, <unk> and the space
UNITS = ("word", "char", "raw")


class Rule(NamedTuple):
    holds: Callable[[Any], bool]
    wording: str


def at_least(low: float) -> Rule:
    return Rule(lambda value: value >= low, f"at least {low}")


def one_of(*choices: str) -> Rule:
    return Rule(lambda value: value in choices, f"one of {', '.join(choices)}")


def _is_text_encoding(name: str) -> bool:
    try:
        return "".encode(codecs.lookup(name).name) is not None
    except (LookupError, ValueError):
        return False


ENCODING = Rule(_is_text_encoding, "an encoding that Python knows, such as utf-8, utf-16, gb18030 or cp1252")
ANY = Rule(lambda value: True, "")
POSITIVE = Rule(lambda value: value > 0, "above 0")
SHARE = Rule(lambda value: 0 <= value < 1, "at least 0 and below 1")
SEED = Rule(lambda value: 0 <= value < 2**32, "from 0 to 4294967295")


def setting(default: Any, rule: Rule = ANY, *, may_change: bool = False) -> Any:
    """A config key. None means "work it out"; `may_change` lets a resumed run give another value."""
    return dataclasses.field(default=default, metadata={"rule": rule, "may_change": may_change})


@dataclass(frozen=True)
class DataConfig:
    path: str = setting("", may_change=True)  # a run knows its data by content, so the files may move
    weights: str = setting("")
    format: str = setting("auto", may_change=True)  # likewise these four: what they change shows in the content
    encoding: str = setting("utf-8", ENCODING, may_change=True)
    columns: str = setting("", may_change=True)
    speaker: str = setting("", may_change=True)
    targets: str = setting("all", one_of("all", "last"))
    direction: str = setting("forward", one_of("forward", "backward"))
    dedupe: bool = setting(False)
    tokenizer: str = setting("bpe", one_of("bpe", "char", "gpt2"))
    vocab_size: int = setting(8000, at_least(RESERVED_IDS))
    max_context: int | None = setting(None, at_least(2))
    max_reply: int | None = setting(None, at_least(1))
    max_turns: int | None = setting(None, at_least(1))
    row_length: int | None = setting(None, at_least(1))
    unit: str = setting("raw", one_of(*UNITS), may_change=True)
    references: str = setting("own", one_of("own", "shared"), may_change=True)

    @property
    def is_documents(self) -> bool:
        return self.format == DOCUMENTS

    def source_paths(self) -> list[Path]:
        """Pre-training takes several, separated by commas."""
        several = self.is_documents and not Path(self.path).expanduser().exists()
        return [paths.locate(path.strip()) for path in (self.path.split(",") if several else [self.path]) if path]

    def source_weights(self) -> list[float]:
        """Empty if the sources are to be mixed by their size."""
        try:
            weights = [float(weight) for weight in self.weights.split(",")] if self.weights else []
        except ValueError:
            weights = [math.nan]
        count = len(self.source_paths())
        if weights and (len(weights) != count or not all(0 < weight < math.inf for weight in weights)):
            raise UserError(f"data.weights must be {count} numbers above 0, one for each path, not {self.weights!r}.")
        return weights


@dataclass(frozen=True)
class ModelConfig:
    family: str = setting("lm")
    layers: int | None = setting(None, at_least(1))
    width: int | None = setting(None, at_least(1))
    heads: int | None = setting(None, at_least(1))
    ffn_width: int | None = setting(None, at_least(1))
    positions: int | None = setting(None, at_least(3))
    norm: str | None = setting(None, one_of("pre", "post"))
    embedding_width: int | None = setting(None, at_least(1))
    encoder_width: int | None = setting(None, at_least(1))
    context_width: int | None = setting(None, at_least(1))
    latent_width: int | None = setting(None, at_least(1))
    dropout: float = setting(0.0, SHARE)
    word_drop: float = setting(0.0, SHARE)
    utterance_drop: float = setting(0.0, SHARE)
    dtype: str = setting("auto", one_of(*DTYPES))
    attention: str = setting("auto", one_of("auto", "plain"), may_change=True)


SHAPE_KEYS = ("layers", "width", "heads", "ffn_width", "positions", "norm")
RNN_SHAPE_KEYS = ("embedding_width", "encoder_width", "context_width", "latent_width")


@dataclass(frozen=True)
class LossConfig:
    context_weight: float = setting(0.0, at_least(0))
    label_smoothing: float = setting(0.0, SHARE)
    bag_of_words: float = setting(0.0, at_least(0))
    free_kl: float = setting(0.0, at_least(0))
    kl_warmup_steps: int | None = setting(None, at_least(0))
    kl_warmup_share: float = setting(0.25, SHARE)


@dataclass(frozen=True)
class OptimizerConfig:
    schedule: str = setting("noam", one_of("noam", "linear", "cosine", "constant"))
    learning_rate: float | None = setting(None, POSITIVE)
    warmup_steps: int | None = setting(None, at_least(0))
    warmup_share: float = setting(0.1, SHARE)
    beta1: float = setting(0.9, SHARE)
    beta2: float = setting(0.998, SHARE)
    epsilon: float = setting(1e-9, POSITIVE)
    weight_decay: float = setting(0.0, at_least(0))
    clip_norm: float = setting(1.0, POSITIVE)
    method: str = setting("adam", one_of("adam", "muon"))
    average: float = setting(0.0, SHARE)


@dataclass(frozen=True)
class TrainConfig:
    steps: int | None = setting(None, at_least(1), may_change=True)
    epochs: float = setting(1.0, POSITIVE, may_change=True)
    batch_size: int = setting(8, at_least(1))
    microbatch_size: int | None = setting(None, at_least(1), may_change=True)
    fsdp: int = setting(1, at_least(1), may_change=True)
    remat: bool = setting(False, may_change=True)
    log_every: int = setting(20, at_least(1), may_change=True)
    save_every: int = setting(200, at_least(1), may_change=True)
    validate_every: int | None = setting(None, at_least(1), may_change=True)
    patience: int = setting(5, at_least(0), may_change=True)


@dataclass(frozen=True)
class ReportConfig:
    decoders: str = setting("greedy beam:5 topk:20 topp:0.9", may_change=True)
    replies: int = setting(4, at_least(0), may_change=True)


@dataclass(frozen=True)
class ChatConfig:
    """How typed text is made to look like the training text. Both are learnt from the train split."""

    spelling: str | None = setting(None, may_change=True)
    history: int | None = setting(None, at_least(1), may_change=True)


@dataclass(frozen=True)
class Config:
    seed: int = setting(0, SEED)
    init_from: str = setting("")
    data: DataConfig = DataConfig()
    model: ModelConfig = ModelConfig()
    loss: LossConfig = LossConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    train: TrainConfig = TrainConfig()
    report: ReportConfig = ReportConfig()
    chat: ChatConfig = ChatConfig()

    def replace(self, values: Mapping[str, Any]) -> "Config":
        """A copy with these dotted keys set. This is the one place where keys and values are checked."""
        config = self
        for key, value in values.items():
            section, _, name = key.rpartition(".")
            change = {name: _checked(key, value)}
            if section:
                change = {section: dataclasses.replace(getattr(config, section), **change)}
            config = dataclasses.replace(config, **change)
        return config

    def flat(self) -> dict[str, Any]:
        return flatten(dataclasses.asdict(self))


def flatten(nested: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in nested.items():
        flat |= flatten(value, f"{prefix}{name}.") if isinstance(value, Mapping) else {prefix + name: value}
    return flat


def _fields(section: Any, prefix: str = "") -> dict[str, dataclasses.Field]:
    found: dict[str, dataclasses.Field] = {}
    for field in dataclasses.fields(section):
        nested = dataclasses.is_dataclass(field.type)
        found |= _fields(field.type, f"{field.name}.") if nested else {prefix + field.name: field}
    return found


FIELDS = _fields(Config)


def value_type(key: str) -> tuple[type, bool]:
    """A key's type, and whether it may be None."""
    if key not in FIELDS:
        near = [known for known in FIELDS if known.endswith("." + key.rpartition(".")[2])]
        siblings = [known for known in FIELDS if known.partition(".")[0] == key.partition(".")[0]]
        hint = f"did you mean {near[0]}?" if near else suggestion(key, siblings or FIELDS)
        raise UserError(f"There is no config key {key}; {hint}")
    kind: Any = FIELDS[key].type
    return (typing.get_args(kind)[0], True) if isinstance(kind, types.UnionType) else (kind, False)


def parse_value(key: str, text: str) -> Any:
    """A value as typed on the command line. What does not parse stays text, for `Config.replace` to refuse."""
    kind, optional = value_type(key)
    if optional and text.lower() in ("none", "auto"):
        return None
    if kind is bool:
        return {"true": True, "false": False}.get(text.lower(), text)
    try:
        return kind(text)
    except ValueError:
        return text


def _checked(key: str, value: Any) -> Any:
    kind, optional = value_type(key)
    if value is None and optional:
        return None
    if kind is float and type(value) is int:
        value = float(value)
    if type(value) is not kind or (isinstance(value, float) and not math.isfinite(value)):
        wanted = {int: "a whole number", float: "a finite number", str: "text", bool: "true or false"}[kind]
        raise UserError(f"{key} must be {wanted}, not {value!r}.")
    rule = FIELDS[key].metadata["rule"]
    if not rule.holds(value):
        raise UserError(f"{key} must be {rule.wording}, not {value!r}.")
    return value
