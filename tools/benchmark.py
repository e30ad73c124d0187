"""Times jaxdialog beside transformers, on the same weights and inputs. docs/performance.md has the method.

    python tools/benchmark.py --model=runs/dailydialog-gpt2

The model is a pre-norm run. It must be fine-tuned, because most of the gain comes from replies that end.
"""

import argparse
import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch
import transformers

from jaxdialog import evaluation, experiment, export, loading, runtime
from jaxdialog.config import DTYPES
from jaxdialog.data.corpus import Corpus
from jaxdialog.decoding.options import Decoder, Options
from jaxdialog.models.gpt2 import export_params
from jaxdialog.responder import Responder
from jaxdialog.sharding import make_mesh
from jaxdialog.types import PackedBatch

PEER_DECODERS: dict[str, dict[str, Any]] = {
    "greedy": {},
    "topk:50": {"do_sample": True, "top_k": 50},
    "topp:0.9": {"do_sample": True, "top_k": 0, "top_p": 0.9},
    "beam:5": {"num_beams": 5, "length_penalty": 0.0},
}
STEP_SHAPE = (8, 256)


def timed(work: Callable[[], Any], repeats: int) -> tuple[float, Any]:
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = work()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds), result


def peer_model(source: loading.Source) -> transformers.GPT2LMHeadModel:
    # No dropout, as on our side, and the fused form of GPT-2's GELU.
    changes = {"embd_pdrop": 0.0, "resid_pdrop": 0.0, "attn_pdrop": 0.0, "activation_function": "gelu_pytorch_tanh"}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config.from_dict(export.model_config(source) | changes))
    tensors = export_params(source.read_params(), source.config.model.layers)
    model.transformer.load_state_dict({k.removeprefix("transformer."): torch.tensor(v) for k, v in tensors.items()})
    return model.to("cuda" if torch.cuda.is_available() else "cpu")


def peer_decode(model: Any, prompts: list[list[int]], decoder: str, max_tokens: int) -> list[list[int]]:
    size, marker, replies = 16 if decoder.startswith("beam") else 32, model.config.eos_token_id, []
    for first in range(0, len(prompts), size):
        batch = prompts[first : first + size]
        width = max(map(len, batch))
        ids = torch.tensor([[marker] * (width - len(prompt)) + prompt for prompt in batch], device=model.device)
        mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in batch], device=model.device)
        with torch.inference_mode():
            output = model.generate(
                ids, attention_mask=mask, min_new_tokens=1, max_new_tokens=max_tokens, **PEER_DECODERS[decoder]
            )
        replies += output[:, width:].tolist()
    return replies


def compare_decoding(source: loading.Source, count: int, repeats: int) -> None:
    loaded = loading.load_weights(source)
    responder, tokenizer = Responder(loaded), source.tokenizer
    examples = evaluation.examples(Corpus(source.config.data).stores(tokenizer)["test"], "last")[:count]
    contexts = sorted((example.context for example in examples), key=lambda each: len(responder.prompts([each])[0]))
    prompts = responder.prompts(contexts)
    peer = peer_model(source).to(getattr(torch, loaded.model.dtype.name)).eval()
    print(f"{len(prompts)} contexts of {statistics.mean(map(len, prompts)):.0f} tokens on average")

    def ours(decoder: str) -> list[str]:
        return [best.text for best, *_ in responder.respond(contexts, Options(Decoder.parse(decoder)))]

    for decoder in PEER_DECODERS:
        first, _ = timed(functools.partial(ours, decoder), 1)
        seconds, texts = timed(functools.partial(ours, decoder), repeats)
        peer_decode(peer, prompts[:2], decoder, 2)
        peer_work = functools.partial(peer_decode, peer, prompts, decoder, source.config.data.max_reply)
        peer_seconds, peer_ids = timed(peer_work, repeats)
        peer_texts = [tokenizer.decode(ids).strip() for ids in peer_ids]
        lengths = [statistics.mean(map(len, tokenizer.encode(each))) for each in (texts, peer_texts)]
        check = f"mean length {lengths[0]:.1f} and {lengths[1]:.1f}"
        if not Decoder.parse(decoder).samples:
            check += f", {statistics.mean(a == b for a, b in zip(texts, peer_texts, strict=True)):.0%} the same"
        report(f"{decoder}, contexts/s", len(prompts), seconds, peer_seconds, first, check)


def compare_training(source: loading.Source, repeats: int, compile_peer: bool) -> None:
    """A bare step: every token is a target, so packing gains nothing."""
    rows, length = STEP_SHAPE
    stream = Corpus(source.config.data).stores(source.tokenizer)["train"].tokens[: rows * (length + 1)]
    tokens, ones = stream.astype(np.int32).reshape(rows, -1), np.ones(STEP_SHAPE, np.int32)
    batch = PackedBatch(tokens[:, :-1], tokens[:, 1:], ones.cumsum(1, np.int32) - 1, ones, ones > 0, ones < 0)
    config = source.config.replace({"model.dropout": 0, "loss.label_smoothing": 0})
    trainer = experiment.build_trainer(config, 1000, length, make_mesh(devices=jax.devices()[:1]))
    state = trainer.fresh_state(source.read_params())

    def step() -> float:
        nonlocal state
        state, result = jax.block_until_ready(trainer.step(state, batch, 1))
        return float(result.sums.total / result.sums.reply_tokens)

    first, loss = timed(step, 1)
    seconds, _ = timed(step, 3 * repeats)
    state = None

    peer = peer_model(source).train()
    adamw = torch.optim.AdamW(peer.parameters(), 1e-5, fused=True)
    inputs, targets = (torch.tensor(x, dtype=torch.long, device=peer.device) for x in batch[:2])

    def peer_loss() -> torch.Tensor:
        with torch.autocast(peer.device.type, torch.bfloat16, enabled=trainer.model.dtype.name == "bfloat16"):
            return torch.nn.functional.cross_entropy(
                peer(inputs, use_cache=False).logits.flatten(0, 1), targets.ravel()
            )

    forward = torch.compile(peer_loss) if compile_peer else peer_loss

    def peer_step() -> float:
        loss = forward()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(peer.parameters(), 1.0)
        adamw.step()
        adamw.zero_grad()
        return loss.item()

    _, their_loss = timed(peer_step, 1)
    peer_seconds, _ = timed(peer_step, 3 * repeats)
    job = f"step{', peer compiled' if compile_peer else ''}, tokens/s"
    report(job, rows * length, seconds, peer_seconds, first, f"loss {loss:.3f} and {their_loss:.3f}")


def report(job: str, amount: int, seconds: float, peer_seconds: float, first_seconds: float, check: str) -> None:
    print(
        f"{job:30} jaxdialog {amount / seconds:8.1f}  transformers {amount / peer_seconds:8.1f}  "
        f"{peer_seconds / seconds:5.2f}x  (first call {max(0, first_seconds - seconds):.0f} s longer; {check})",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", required=True, metavar="RUN")
    parser.add_argument("--contexts", type=int, default=192)
    parser.add_argument("--repeats", type=int, default=3, help="timings of which the median is taken")
    parser.add_argument("--only", choices=("decoding", "training"))
    parser.add_argument("--compile_peer", action="store_true", help="use torch.compile for the peer's training step")
    parser.add_argument("--dtype", choices=DTYPES, default="auto", help="of both; in float32 the replies should agree")
    flags = parser.parse_args()
    runtime.tune_process()
    source = loading.open_source(flags.model)
    source = source._replace(config=source.config.replace({"model.dtype": flags.dtype}))
    if not source.run or source.config.model.norm != "pre":
        parser.error("--model must be the run folder of a pre-norm model")
    print(f"jax {jax.__version__}, torch {torch.__version__}, transformers {transformers.__version__}, {jax.devices()}")
    if flags.only != "training":
        compare_decoding(source, flags.contexts, flags.repeats)
    if flags.only != "decoding":
        compare_training(source, flags.repeats, flags.compile_peer)


if __name__ == "__main__":
    main()
