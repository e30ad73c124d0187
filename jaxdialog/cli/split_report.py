"""What train, evaluate and decode --split have in common: measuring a model on a split, and printing that."""

import argparse
import contextlib
import json
import random
from collections.abc import Sequence
from typing import IO, Any, NamedTuple

from jaxdialog import evaluation, loading, runtime
from jaxdialog.cli.config_files import load_config
from jaxdialog.cli.output import one_line, output_file, print_table, write_json_line
from jaxdialog.config import FIELDS, Config
from jaxdialog.data.corpus import Corpus
from jaxdialog.data.store import TokenStore
from jaxdialog.decoding.options import Options
from jaxdialog.errors import UserError
from jaxdialog.preparation import check_limits
from jaxdialog.responder import Responder

_TRAINING_ONLY = ("data.weights", "data.targets", "data.tokenizer", "data.vocab_size")
_DATA_KEYS = [key for key in FIELDS if key.startswith("data.") and key not in _TRAINING_ONLY]


class Report(NamedTuple):
    summary: dict[str, Any]
    examples: list[evaluation.Example]
    decoded: list[evaluation.Decoded]


def run(flags: argparse.Namespace, options: Sequence[Options], with_perplexity: bool) -> None:
    runtime.tune_process()
    source = loading.open_source(flags.model, flags.checkpoint)
    config = _with_chosen_data(source, flags)
    if options and config.data.is_documents and (flags.decoder or flags.output or flags.turns):
        raise UserError("Documents have no replies to decode; measure them with `jaxdialog evaluate` and no --decoder.")
    corpus = Corpus(config.data)
    with output_file(flags, corpus.paths) if flags.output else contextlib.nullcontext() as stream:
        stores = corpus.stores(source.tokenizer)
        if source.run and not flags.config:
            # Changed data splits differently, which could put dialogues that were trained on into test.
            advice = "or name other data with --config=FILE."
            source.run.require_same_data({flags.split: stores[flags.split].sha256}, config.data.path, advice)
        loaded = loading.load_weights(source._replace(config=config), flags.dtype)
        report = measure(loaded, stores[flags.split], flags.split, flags.turns or "last", options, with_perplexity)
        if stream:
            _write_replies(stream, report)
    print_report(report, flags.json)


def _with_chosen_data(source: loading.Source, flags: argparse.Namespace) -> Config:
    if unusable := [key for key in flags.overrides if key not in _DATA_KEYS]:
        raise UserError(
            f"{unusable[0]} has no effect on a trained model; only {', '.join(_DATA_KEYS)} can be set here."
        )
    if not (flags.config or source.run):
        raise UserError(f"{flags.model} has no data of its own; name some, as in --config=configs/dailydialog.py.")
    chosen = flags.overrides
    if flags.config:
        values = load_config(flags.config, flags.overrides).config.flat()
        chosen = {key: values[key] for key in _DATA_KEYS if values[key] is not None}
    config = source.config.replace(chosen | {"data.weights": ""})
    check_limits(config)
    return config


def measure(
    loaded: loading.LoadedModel,
    store: TokenStore,
    split: str,
    turns: str,
    options: Sequence[Options],
    with_perplexity: bool = True,
) -> Report:
    responder, examples = Responder(loaded), evaluation.examples(store, turns, loaded.config.data.references)
    decoded = [evaluation.decode(responder, examples, each) for each in options if not loaded.config.data.is_documents]
    summary: dict[str, Any] = {
        "step": loaded.step,
        "split": split,
        "turns": turns,
        "unit": loaded.config.data.unit,
        "examples": len(examples),
    }
    if with_perplexity:
        summary |= evaluation.likelihood(loaded, store)
    summary["rows"] = [{"decoder": each.options.decoder.name} | each.scores for each in decoded]
    return Report(summary, examples, decoded)


def _write_replies(stream: IO[str], report: Report) -> None:
    for decoded in report.decoded:
        for (context, references), reply in zip(report.examples, decoded.replies, strict=True):
            record = {"context": context.turns} | ({"persona": context.persona} if context.persona else {})
            answer = {"decoder": decoded.options.decoder.name, "response": reply.text, "score": reply.score}
            write_json_line(stream, {**record, "references": references, **answer})


def print_replies(report: Report, count: int) -> None:
    """Of examples drawn with a fixed seed, so every run on this data shows the same ones."""
    total = len(report.examples) if report.decoded else 0
    for index in random.Random(0).sample(range(total), min(count, total)):
        context, references = report.examples[index]
        rows = [("context", turn) for turn in context.turns[-3:]] + [("reference", references[0])]
        rows += [(each.options.decoder.name, each.replies[index].text) for each in report.decoded]
        width = max(len(label) for label, _ in rows)
        print(*(f"{label:>{width}}  {one_line(text)}" for label, text in rows), "", sep="\n")


def print_report(report: Report, as_json: bool) -> None:
    summary = report.summary
    if as_json:
        print(json.dumps(summary))
        return
    if "ppl" in summary:
        line = "{split}, {reply_tokens:,} tokens: perplexity {ppl:.2f}, {bits_per_byte:.3f} bits a byte"
        print(line.format_map(summary))
    if summary["rows"]:
        print("{split}, {turns} turns: {examples:,} examples, unit {unit}".format_map(summary))
        print_table(summary["rows"], "decoder")
