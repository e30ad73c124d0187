"""Pre-training on Chinese text, by character. The paper uses Wikipedia and news."""

from ml_collections import ConfigDict

from jaxdialog import presets


def get_config(variant: str = "lm12") -> ConfigDict:
    config = presets.pretraining(variant)
    config.data.path = "data/pretrain_zh"
    config.data.tokenizer = "char"
    config.data.vocab_size = 27_681
    return config
