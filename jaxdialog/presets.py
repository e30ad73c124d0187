"""The variants that the files in configs/ start from."""

from typing import Any

from ml_collections import ConfigDict

from jaxdialog.config import DOCUMENTS, Config
from jaxdialog.errors import UserError, suggestion


def _shape(layers: int, width: int, heads: int, norm: str) -> dict[str, Any]:
    return {"model.layers": layers, "model.width": width, "model.heads": heads, "model.norm": norm}


_PAPER_RECIPE = {
    "model.dropout": 0.2,
    "loss.label_smoothing": 0.1,
    "train.batch_size": 32,
    "train.epochs": 40,
    "train.save_every": 1000,
}
_DECAYING_ADAMW = {
    "optimizer.schedule": "linear",
    "optimizer.beta2": 0.98,
    "optimizer.epsilon": 1e-8,
    "optimizer.warmup_share": 0.05,
}

VARIANTS: dict[str, dict[str, Any]] = {
    "lm12": _shape(12, 768, 12, "post") | _PAPER_RECIPE,
    "lm24": _shape(24, 768, 12, "post") | _PAPER_RECIPE,
    "lm345m": _shape(24, 1024, 16, "pre") | _PAPER_RECIPE,
    "small": _shape(4, 256, 4, "pre")
    | _DECAYING_ADAMW
    | {"optimizer.learning_rate": 2e-3, "optimizer.warmup_share": 0.1, "optimizer.weight_decay": 0.1}
    | {"train.batch_size": 4, "train.epochs": 4},
    "gpt2": _DECAYING_ADAMW
    | {
        "init_from": "openai-community/gpt2",
        "optimizer.learning_rate": 2e-4,
        "optimizer.weight_decay": 0.01,
        "train.batch_size": 5,
    },
}


# These start from a pre-training run of the variant that they name, and take its tokenizer.
PRETRAINED = {"biglm12": "lm12", "biglm24": "lm24", "biglm345m": "lm345m", "bigsmall": "small"}


def variant(name: str, language: str = "en") -> ConfigDict:
    """A locked ConfigDict with every key, set for this variant. `language` says which pre-training a big one needs."""
    if name not in VARIANTS | PRETRAINED:
        raise UserError(f"There is no variant {name}; {suggestion(name, VARIANTS | PRETRAINED)}")
    values = VARIANTS[PRETRAINED.get(name, name)]
    if name in PRETRAINED:
        values = values | {"init_from": f"runs/pretrain_{language}-{PRETRAINED[name]}"}
    config = ConfigDict(type_safe=False)  # Config.replace checks types, and lets a value go back to None
    for key, value in Config().replace(values).flat().items():
        section, _, field = key.rpartition(".")
        if section and section not in config:
            config[section] = ConfigDict(type_safe=False)
        (config[section] if section else config)[field] = value
    return config.lock()


def pretraining(name: str) -> ConfigDict:
    config = variant(name)
    config.data.format = DOCUMENTS
    config.data.max_context, config.data.max_reply = 448, 64  # rows of 512, which hold any of the paper's fine-tunings
    config.train.epochs = 1
    config.report.decoders = ""
    return config
