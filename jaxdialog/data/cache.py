"""Folders of derived data, named by everything that went into them, and the arrays inside them."""

import hashlib
import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from numpy.typing import ArrayLike, DTypeLike

from jaxdialog.data.text_files import TextFile
from jaxdialog.runtime import cache_root
from jaxdialog.version import __version__

REVISION = 3  # raise this whenever the same inputs would give other contents


def cached_folder(kind: str, inputs: Any, build: Callable[[Path], None]) -> Path:
    """Builds beside the final name and renames, so an interrupted build is never taken as whole."""
    key = hashlib.sha256(json.dumps([__version__, REVISION, inputs]).encode()).hexdigest()[:24]
    folder = cache_root() / kind / key
    if not folder.exists():
        folder.parent.mkdir(exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if not folder.exists():  # another process may have built it meanwhile
                partial = folder.with_suffix(".partial")
                shutil.rmtree(partial, ignore_errors=True)
                partial.mkdir()
                try:
                    build(partial)
                    partial.rename(folder)
                finally:
                    shutil.rmtree(partial, ignore_errors=True)
    return folder


def sha256(file: TextFile) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()  # type: ignore[call-overload]


def append_array(file: Path, values: ArrayLike, dtype: DTypeLike) -> None:
    with file.open("ab") as stream:
        stream.write(np.asarray(values, dtype).tobytes())


def map_array(file: Path, dtype: DTypeLike) -> np.ndarray:
    return np.asarray(np.memmap(file, dtype, mode="r")) if file.stat().st_size else np.empty(0, dtype)
