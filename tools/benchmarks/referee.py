"""Reads each side's replies with transformers in float32, and says how they stand in that model's distribution."""

import torch

from benchmarks.jobs import JOBS, Decoding
from benchmarks.measuring import Record, answer
from benchmarks.side_transformers import load


def judge(logits: torch.Tensor, reply: list[int], job: Decoding, forbidden: list[int], marker: int) -> Record:
    log_probs, tokens = logits.log_softmax(-1), torch.tensor(reply, device=logits.device)[:, None]
    chosen = log_probs.gather(1, tokens)[:, 0]
    log_probs[:, forbidden] = log_probs[0, marker] = -1e9
    top_p = job.setting("topp")
    ranked = log_probs.topk(log_probs.shape[1] if top_p else int(job.setting("topk") or 1)).values
    shares = ranked.softmax(-1)
    is_allowed = shares.cumsum(-1) - shares < (top_p or 2)
    shares = shares * is_allowed / (shares * is_allowed).sum(-1, keepdim=True)
    mean = (shares * ranked).sum(-1)
    return {
        "log_prob": chosen.sum().item(),
        # How far each token is below the least likely one that the decoder may take.
        "shortfalls": (ranked.where(is_allowed, 0).amin(-1) - chosen).clamp(min=0).tolist(),
        "surprise": (mean - chosen).sum().item(),
        "variance": (shares * (ranked - mean[:, None]) ** 2).sum().item(),
        "logit_size": logits.amax(-1).abs().max().item(),
    }


@torch.inference_mode()
def run(request: Record) -> Record:
    model, verdicts = load(request, "float32").eval(), []
    for name, prompt, reply in request["cases"]:
        ids = torch.tensor([prompt + reply[:-1]], device=model.device)
        logits = model(ids, use_cache=False, logits_to_keep=len(reply)).logits[0]
        verdicts.append(judge(logits, reply, JOBS[name], request["textless"], request["marker"]))
    return {"verdicts": verdicts}


if __name__ == "__main__":
    answer(run)
