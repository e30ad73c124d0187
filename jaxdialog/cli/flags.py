"""Flags that several commands share."""

import argparse

from jaxdialog.config import DTYPES
from jaxdialog.decoding.options import Decoder, Options
from jaxdialog.decoding.ranking import RANKERS

DECODERS_HELP = "greedy, beam:N, topk:K, topp:P or topk:K,topp:P"


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model", required=True, help="a run folder, a Hugging Face GPT-2 folder or a Hugging Face name"
    )
    parser.add_argument("--checkpoint", default="best", metavar="best|latest|STEP", help="default: best")
    parser.add_argument("--dtype", choices=DTYPES, help="of matrix products (default: the run's model.dtype)")


def add_data(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--config",
        metavar="FILE[:VARIANT]",
        help="take the data from this config instead of the run's own; --config.data.KEY=VALUE changes a key of either",
    )
    parser.add_argument(
        "--turns", choices=("last", "all"), help="which replies to decode (default: last, as in the paper)"
    )


def add_decoding(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--best_of", type=int, default=1, metavar="N", help="rank N candidates and keep the best")
    parser.add_argument(
        "--rank", choices=RANKERS, help="the score: likelihood (Eq. 5; the default with --best_of) or summed logprob"
    )
    parser.add_argument(
        "--max_tokens", type=int, metavar="N", help="the longest reply (default: the run's data.max_reply)"
    )
    parser.add_argument("--temperature", type=float, default=1.0, help="for topk and topp; 0 is greedy")
    parser.add_argument("--seed", type=int, default=0)


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON document instead of a table")


def decoding_options(flags: argparse.Namespace, decoder: str) -> Options:
    return Options(Decoder.parse(decoder), flags.best_of, flags.rank, flags.max_tokens, flags.temperature, flags.seed)
