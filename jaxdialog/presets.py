"""The variants that the files in configs/ start from."""

from typing import Any

from ml_collections import ConfigDict

from jaxdialog.config import Config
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
    | {"optimizer.learning_rate": 2e-3, "optimizer.weight_decay": 0.1, "train.batch_size": 4, "train.epochs": 4},
    "gpt2": _DECAYING_ADAMW
    | {
        "init_from": "openai-community/gpt2",
        "optimizer.learning_rate": 2e-4,
        "optimizer.weight_decay": 0.01,
        "train.batch_size": 5,
    },
}


def variant(name: str) -> ConfigDict:
    """A locked ConfigDict with every key, set for this variant."""
    if name not in VARIANTS:
        raise UserError(f"There is no variant {name}; {suggestion(name, VARIANTS)}")
    config = ConfigDict(type_safe=False)  # Config.replace checks types, and lets a value go back to None
    for key, value in Config().replace(VARIANTS[name]).flat().items():
        section, _, field = key.rpartition(".")
        if section and section not in config:
            config[section] = ConfigDict(type_safe=False)
        (config[section] if section else config)[field] = value
    return config.lock()
