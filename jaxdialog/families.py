"""The one table that says which model and which layout a config means."""

from collections.abc import Callable
from typing import NamedTuple

import flax.linen as nn
import jax

from jaxdialog.config import SHAPE_KEYS, Config
from jaxdialog.data.concatenated import ConcatenatedLayout
from jaxdialog.data.running_text import RunningTextLayout
from jaxdialog.errors import UserError, suggestion
from jaxdialog.models.transformer import TransformerLM
from jaxdialog.runtime import product_dtype
from jaxdialog.types import Params


class Family(NamedTuple):
    model: Callable[[Config], nn.Module]
    layout: type[ConcatenatedLayout]
    documents_layout: type[ConcatenatedLayout]


def _language_model(config: Config) -> nn.Module:
    shape = {key: getattr(config.model, key) for key in SHAPE_KEYS}
    dtype = product_dtype(config.model.dtype)
    return TransformerLM(
        vocab_size=config.data.vocab_size,
        dropout=config.model.dropout,
        dtype=dtype,
        fuses=config.model.attention == "auto",
        remat=config.train.remat,
        **shape,
    )


FAMILIES = {"lm": Family(_language_model, ConcatenatedLayout, RunningTextLayout)}


def family(config: Config) -> Family:
    if config.model.family not in FAMILIES:
        raise UserError(f"There is no model.family {config.model.family}; {suggestion(config.model.family, FAMILIES)}")
    return FAMILIES[config.model.family]


def build_model(config: Config) -> nn.Module:
    """From a resolved config."""
    return family(config).model(config)


def build_layout(config: Config) -> ConcatenatedLayout:
    assert config.data.max_context is not None and config.data.max_reply is not None
    layout = family(config).documents_layout if config.data.is_documents else family(config).layout
    return layout(config.data.max_context, config.data.max_reply)


def param_shapes(model: nn.Module) -> Params:
    return jax.eval_shape(lambda: model.init(jax.random.key(0), method="build")["params"])
