"""DailyDialog (Li et al. 2017): everyday English conversations of several turns."""

from ml_collections import ConfigDict

from jaxdialog import presets


def get_config(variant: str = "lm12") -> ConfigDict:
    config = presets.variant(variant)
    config.data.path = "data/dailydialog"
    config.data.format = "dailydialog"
    config.data.vocab_size = 12_244
    config.data.max_context = config.data.max_context or 300
    config.data.max_reply = 64
    config.data.unit = "word"
    return config
