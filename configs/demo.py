"""A tiny model on the small model-written corpus beside this file. It needs no network."""

from pathlib import Path

from ml_collections import ConfigDict

from jaxdialog import presets


def get_config(variant: str = "small") -> ConfigDict:
    config = presets.variant(variant)
    config.data.path = str(Path(__file__).parent / "demo_corpus")
    if variant == "small":
        config.model.layers = 2
        config.model.width = 128
        config.optimizer.learning_rate = 3e-3
        config.train.batch_size = 8
        config.train.epochs = 20
        config.train.log_every = 100
        config.train.validate_every = 200
    return config
