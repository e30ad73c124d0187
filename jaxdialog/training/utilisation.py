"""Model FLOP utilisation: the arithmetic that the model needs, as a share of what the devices could do."""

import re
from collections.abc import Callable, Sequence

import jax

from jaxdialog.config import Config
from jaxdialog.types import Params

# The makers' figures for dense bfloat16, in TFLOP/s, by JAX's name for the device. The first match counts.
_PEAKS = {
    "TPU v4$": 275,
    "TPU v5( lite|e)": 197,
    "TPU v5p?$": 459,
    "TPU v6( lite|e)": 918,
    "A100": 312,
    "H100 PCIe": 756,
    "H[12]00 NVL": 835,
    "H[12]00": 989,
}


def ideal_seconds(
    config: Config, shapes: Params, row_length: int, devices: Sequence[jax.Device]
) -> Callable[[float, float], float] | None:
    """From (tokens, reply tokens) to the time that training on them takes at the devices' peak, if that is known.

    Counted as in PaLM's appendix B, but the output layer only for tokens with a weight, since it visits no others.
    """
    peak = next((peak for name, peak in _PEAKS.items() if re.search(name, devices[0].device_kind)), None)
    if peak is None or config.model.family != "lm":
        return None
    layers, width = config.model.layers or 0, config.model.width or 0
    weights = sum(leaf.size for path, leaf in jax.tree.leaves_with_path(shapes) if path[-1].key == "kernel")
    body, output = 6 * weights + 12 * layers * width * row_length, 6 * config.data.vocab_size * width

    def seconds(tokens: float, reply_tokens: float) -> float:
        weighted = tokens if config.loss.context_weight else reply_tokens
        return (body * tokens + output * weighted) / (peak * 1e12 * len(devices))

    return seconds
