"""Whether the sides did the same work.

Rounding breaks near ties either way, and one other token changes all that follow, so replies cannot be compared as
text. Each side's are held instead to what its decoder may do with the float32 model, give or take its own rounding.
"""

import math
import statistics

from benchmarks import processes
from benchmarks.jobs import JOBS, OURS, TRANSFORMERS, Decoding
from benchmarks.measuring import Record

CHECKED_CONTEXTS = 32  # of a job, evenly spaced
# How far a logit may move, as a share of its size. GPT-2's pass 128, where bfloat16 has steps of 1.
LOGIT_ERROR = {"float32": 2**-15, "bfloat16": 2**-7, "int8": 2**-5}
SMALLEST_LOGIT_SIZE = 16  # below this, the error comes from the layers and not from rounding the logits
MOST_STANDARD_ERRORS = 5
STEP_ERROR = {"float32": {"loss": 1e-4, "grad_norm": 1e-3}, "bfloat16": {"loss": 5e-3, "grad_norm": 5e-2}}
EPOCH_ERROR = {"held_out_loss": 0.05, "reply_tokens": 0.03}  # the sides batch, order and cut the dialogues differently


def _verdict(agrees: bool, detail: str) -> Record:
    return {"agrees": agrees, "detail": detail}


def training_verdict(ours: Record, peer: Record, errors: dict[str, float]) -> Record:
    agrees = all(math.isclose(ours[key], peer[key], rel_tol=error) for key, error in errors.items())
    return _verdict(agrees, ", ".join(f"{key} {ours[key]:.6g} and {peer[key]:.6g}" for key in errors))


def decoding_verdict(job: Decoding, dtype: str, judged: list[Record], best_log_probs: list[float]) -> Record:
    """`judged` is the referee's word on one side's replies; `best_log_probs` are of any side's to the same contexts."""
    margin = LOGIT_ERROR[dtype] * max(SMALLEST_LOGIT_SIZE, *(each["logit_size"] for each in judged))
    if job.beam > 1:  # searches prune and stop by different rules, so a few may end elsewhere
        close = [each["log_prob"] >= best - margin for each, best in zip(judged, best_log_probs, strict=True)]
        return _verdict(
            statistics.mean(close) >= (0.5 if dtype == "int8" else 0.75),
            f"{sum(close)} of {len(close)} within {margin:.2g} of the best",
        )
    shortfalls = [shortfall for each in judged for shortfall in each["shortfalls"]]
    worst, mean = max(shortfalls), statistics.mean(shortfalls)
    detail, is_typical = f"tokens off by {mean:.2g}, at worst {worst:.2g} (margin {margin:.2g})", True
    if job.samples and job.best_of == 1:  # a greedy or a cooler sampler would stay among the allowed tokens
        z = sum(each["surprise"] for each in judged) / math.sqrt(sum(each["variance"] for each in judged) + margin**2)
        detail, is_typical = f"{detail}, z = {z:.1f}", abs(z) <= MOST_STANDARD_ERRORS
    # Quantising makes another model, with outliers and a distribution of its own, so it need only be near on average.
    return _verdict(mean <= margin / 8 and (dtype == "int8" or (worst <= margin and is_typical)), detail)


def check(plan: Record, results: dict[str, Record], referee_python: str | None) -> dict[str, Record]:
    """A verdict for each job and side that could be checked."""
    verdicts: dict[str, Record] = {name: {} for name in results}
    cases: dict[str, dict[str, list[tuple]]] = {}
    for name, by_side in results.items():
        job, done = JOBS[name], {side: result for side, result in by_side.items() if "error" not in result}
        if isinstance(job, Decoding):
            prompts = plan["jobs"][name]["prompts"]
            places = range(len(prompts))[:: math.ceil(len(prompts) / CHECKED_CONTEXTS)]
            cases[name] = {
                side: [(name, tuple(prompts[place]), tuple(result["replies"][place])) for place in places]
                for side, result in done.items()
            }
        elif OURS in done and TRANSFORMERS in done:
            errors = STEP_ERROR[plan["setup"]["dtype"]] if job.length else EPOCH_ERROR
            verdicts[name] = dict.fromkeys(done, training_verdict(done[OURS], done[TRANSFORMERS], errors))

    distinct = list({case for by_side in cases.values() for each in by_side.values() for case in each})
    if not distinct or not referee_python:
        return verdicts
    answer = processes.call(referee_python, "referee", plan["setup"] | {"cases": distinct})
    if "error" in answer:
        return verdicts | {name: dict.fromkeys(cases[name], _verdict(False, answer["error"])) for name in cases}
    word = dict(zip(distinct, answer["verdicts"], strict=True))
    for name, by_side in cases.items():
        judged = {side: [word[case] for case in each] for side, each in by_side.items()}
        best = [max(each["log_prob"] for each in context) for context in zip(*judged.values(), strict=True)]
        for side, each in judged.items():
            verdicts[name][side] = decoding_verdict(JOBS[name], results[name][side]["dtype"], each, best)
    return verdicts
