"""CTranslate2, tuned: all cores on one sorted batch, the prompt read at once, and samples through num_hypotheses."""

import json
import sys
from pathlib import Path

from benchmarks.jobs import CT2_INT8, JOBS
from benchmarks.measuring import Record, answer, batches, measure, timed


def run(request: Record) -> Record:
    dtype, folder = "int8" if request["side"] == CT2_INT8 else "float32", Path(request["converted"])
    if "convert" not in request:  # its converters would import these, and add them to its memory
        sys.modules.update(torch=None, transformers=None)
    import ctranslate2

    if "convert" in request:
        partial = folder.with_suffix(".partial")
        converter = ctranslate2.converters.TransformersConverter(request["weights"])
        converter.convert(str(partial), quantization=dtype, force=True)
        settings = json.loads((partial / "config.json").read_bytes())
        # It must have an unknown token, which a byte-level tokenizer has no use for.
        (partial / "config.json").write_text(json.dumps(settings | {"unk_token": settings["eos_token"]}))
        partial.rename(folder)
        return {}

    job, inputs, device = JOBS[request["job"]], request["inputs"], "cuda" if request["on_gpu"] else "cpu"
    generator = ctranslate2.Generator(str(folder), device, compute_type=dtype, intra_threads=request["cores"])
    names = json.loads((folder / "vocabulary.json").read_bytes())
    prompts = [[names[token] for token in prompt] for prompt in inputs["prompts"]]
    options = {
        "beam_size": job.beam,
        "length_penalty": float(job.best_of > 1),  # samples are ranked by their mean log-probability
        "num_hypotheses": job.best_of,
        "return_scores": job.best_of > 1,
        "sampling_topk": int(job.setting("topk") or 0) if job.samples else 1,
        "sampling_topp": job.setting("topp") or 1.0,
        "suppress_sequences": [[names[token]] for token in request["textless"] if job.samples] or None,
        "min_length": 1,
        "max_length": request["config"]["data.max_reply"],
        "end_token": [request["marker"]],
        "return_end_token": True,
        "include_prompt_in_result": False,
    }
    ctranslate2.set_random_seed(0)

    def work(short: bool) -> tuple[float, Record]:
        groups = batches(prompts[: 1 if short else None], inputs["batch"])
        seconds, results = timed(lambda: [r for group in groups for r in generator.generate_batch(group, **options)])
        return seconds, {"replies": [result.sequences_ids[0] for result in results]}

    result = measure(work, request, short_warm_up=not request["on_gpu"])
    if request["on_gpu"]:
        result["peak_bytes"] = None  # it does not tell its device memory
    return result | {"dtype": dtype, "version": f"CTranslate2 {ctranslate2.__version__}"}


if __name__ == "__main__":
    answer(run)
