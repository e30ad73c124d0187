"""Opens MODEL: a run folder, a Hugging Face GPT-2 folder, or a Hugging Face name."""

import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import flax.linen as nn
import jax

from jaxdialog import paths
from jaxdialog.config import DTYPES, FIELDS, INT8, Config
from jaxdialog.console import log
from jaxdialog.data.cache import local_copy
from jaxdialog.data.tokenizer import BytePairs, SentencePiece, Tokenizer, tokenizer_class
from jaxdialog.errors import UserError
from jaxdialog.families import build_model, param_shapes
from jaxdialog.models import gpt2, int8
from jaxdialog.runtime import on_cpu
from jaxdialog.storage import hugging_face
from jaxdialog.storage.files import read_json
from jaxdialog.storage.run_folder import RunFolder
from jaxdialog.types import Params

IMPORTED_MAX_REPLY = 64
# An export's config.json has this entry, with the keys that shape replies but that GPT-2's own entries lack.
OWN_ENTRY = "jaxdialog"
EXPORTED_KEYS: tuple[str, ...] = ("data.tokenizer", "data.max_context", "data.max_reply", "model.dtype")
EXPORTED_KEYS += tuple(key for key in FIELDS if key.startswith("chat."))


class Source(NamedTuple):
    """A model whose weights have not been read yet."""

    config: Config
    tokenizer: Tokenizer
    read_params: Callable[[], Params]  # in float32
    run: RunFolder | None = None
    step: int | None = None


class LoadedModel(NamedTuple):
    config: Config
    tokenizer: Tokenizer
    model: nn.Module
    params: Params
    step: int | None  # of a run's checkpoint
    is_int8: bool = False

    @property
    def dtype(self) -> str:
        return INT8 if self.is_int8 else str(self.model.dtype)


def run_tokenizer(run: RunFolder) -> Tokenizer:
    return tokenizer_class(run.config().data.tokenizer)(run.tokenizer_bytes())


def open_source(name: str, checkpoint: str = "best") -> Source:
    run = RunFolder(paths.locate(name))
    if run.exists:
        return _open_run(run, checkpoint)
    if paths.is_remote(name):
        if not (run.path / "config.json").exists():
            raise UserError(f"{name} has neither run.json nor config.json; give a run folder or an exported one.")
        name = str(local_copy(run.path))
    return _open_hugging_face(name, checkpoint)


def _open_run(run: RunFolder, checkpoint: str) -> Source:
    from jaxdialog.storage.checkpoints import Checkpoints  # Orbax is slow to import

    config, checkpoints = run.config(), Checkpoints(run.path)
    step = checkpoints.find(checkpoint)

    def read_params() -> Params:
        if step != (latest := checkpoints.steps()[-1]):
            log.info("Using step %d of %s, whose latest is %d.", step, run.path, latest)
        place = functools.partial(
            jax.ShapeDtypeStruct, sharding=jax.sharding.SingleDeviceSharding(jax.local_devices()[0])
        )
        shapes = jax.tree.map(lambda leaf: place(leaf.shape, leaf.dtype), param_shapes(build_model(config)))
        return checkpoints.restore(step, "params", shapes)

    return Source(config, run_tokenizer(run), read_params, run, step)


def _open_hugging_face(name: str, checkpoint: str) -> Source:
    folder = hugging_face.locate(name)
    if checkpoint not in ("best", "latest"):
        raise UserError(f"{name} is not a run folder, so it has no checkpoint {checkpoint}; leave --checkpoint out.")
    hf_config = read_json(folder / "config.json")
    settings, own = gpt2.settings(hf_config, name), hf_config.get(OWN_ENTRY, {})
    if not isinstance(own, dict):
        raise UserError(f'The "{OWN_ENTRY}" entry in {folder / "config.json"} is damaged; export the run again.')
    max_reply = min(IMPORTED_MAX_REPLY, settings["model.positions"] // 2)
    limits = {"data.max_reply": max_reply, "data.max_context": settings["model.positions"] - max_reply}
    config = Config().replace(settings | limits | {key: own[key] for key in EXPORTED_KEYS if key in own})
    tokenizer = BytePairs.from_hugging_face(folder) if config.data.tokenizer == "gpt2" else _own_tokenizer(folder, own)
    if len(tokenizer) > config.data.vocab_size:
        raise UserError(
            f"{name} has {len(tokenizer)} tokens but only {config.data.vocab_size} embeddings; "
            "give it the tokenizer that it was trained with."
        )

    def read_params() -> Params:
        shapes = param_shapes(build_model(config))
        return gpt2.import_params(hugging_face.read_tensors(folder), shapes, settings["model.layers"], name)

    return Source(config, tokenizer, read_params)


def _own_tokenizer(folder: Path, own: dict[str, Any]) -> Tokenizer:
    file = folder / SentencePiece.file_name
    if not file.is_file() or hashlib.sha256(file.read_bytes()).hexdigest() != own.get("tokenizer_sha256"):
        raise UserError(f"{file} is missing or is not this model's; copy it from the export or the run it came from.")
    return SentencePiece(file.read_bytes())


def load_weights(source: Source, dtype: str | None = None) -> LoadedModel:
    """For inference: the matrices that only enter products are cast once, instead of at every step."""
    if dtype and dtype not in (*DTYPES, INT8):
        raise UserError(f"dtype must be one of {', '.join((*DTYPES, INT8))}, not {dtype!r}.")
    is_int8 = dtype == INT8
    if is_int8 and on_cpu() and jax.__version_info__ < (0, 12):
        log.info("With JAX %s on a CPU, int8 is slower than the default; it pays from JAX 0.12 on.", jax.__version__)
    config = source.config.replace({"model.dtype": dtype} if dtype and not is_int8 else {})
    model = build_model(config)

    def place(path: tuple, leaf: jax.Array) -> jax.Array:
        is_cast = path[-1].key in ("kernel", "token_table") and leaf.dtype != INT8
        return jax.device_put(leaf.astype(model.dtype) if is_cast else leaf)

    params = jax.tree.map_with_path(place, int8.quantised(source.read_params()) if is_int8 else source.read_params())
    return LoadedModel(config, source.tokenizer, model, params, source.step, is_int8)


def load_model(name: str, checkpoint: str = "best", dtype: str | None = None) -> LoadedModel:
    return load_weights(open_source(name, checkpoint), dtype)
