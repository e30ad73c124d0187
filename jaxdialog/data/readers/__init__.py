"""The table of formats. A reader gives the parts of a path by split; a missing split is held out from train."""

from collections.abc import Callable
from pathlib import Path

from jaxdialog.config import DataConfig
from jaxdialog.data.readers import custom, documents, published
from jaxdialog.data.readers.parts import Part

Reader = Callable[[Path, DataConfig], dict[str, Part]]
READERS: dict[str, Reader] = {**custom.READERS, **published.READERS, documents.FORMAT: documents.open_corpus}
