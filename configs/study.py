"""The paper's study, for `jaxdialog sweep`: whole, on one corpus, or small. docs/study.md describes it."""

from jaxdialog.errors import UserError, suggestion
from jaxdialog.study.design import PAPER_DECODERS, Run, Study, grid

LANGUAGES = {"weibo": "zh", "douban": "zh", "reddit": "en", "dailydialog": "en", "personachat": "en"}
SEVERAL_TURNS = ("douban", "dailydialog", "personachat")  # the corpora of the hierarchical baselines
LAMBDAS = {"loss.context_weight": [0, 0.5, 1]}
LAST = {"data.targets": "last"}  # what the paper trains on


def paper_runs(corpus: str) -> list[Run]:
    def run(variant: str, settings: dict, decoders: list[str] | None = None) -> Run:
        return Run(f"{corpus}-{variant}", f"{corpus}:{variant}", settings, decoders)

    pretraining = f"pretrain_{LANGUAGES[corpus]}"
    return [
        *grid({f"{corpus}-lm12": f"{corpus}:lm12"}, LAMBDAS, LAST),
        run("lm24", LAST),
        *(run(f"big{size}", LAST | {"init_from": f"{{{pretraining}-{size}}}"}) for size in ("lm12", "lm24")),
        run("seq2seq", LAST),
        run("cvae", LAST, ["greedy"]),
        run("mmi", LAST, ["beam:50+mmi"]),
        *(run(variant, {}, ["beam:5"]) for variant in ("hred", "vhred", "vhcr") if corpus in SEVERAL_TURNS),
    ]


def small_runs() -> list[Run]:
    """DailyDialog. The budget is the same number of passes over train; only the λ grid keeps to last turns."""
    budget, small = {"train.epochs": 4}, "dailydialog:small"
    return [
        Run("pretrain", "pretrain_en:small", seeds=[0]),
        *grid({"lm-last": small}, LAMBDAS, budget | LAST),
        Run("lm", small, budget, [*PAPER_DECODERS, "beam:50", "beam:50+mmi --backward_model={lm-backward}"]),
        Run("lm-backward", small, budget | {"data.direction": "backward"}, decoders=[]),
        Run("biglm", "dailydialog:bigsmall", budget | {"init_from": "{pretrain}"}),
        Run("mmi", "dailydialog:mmi_small", budget, ["greedy", "beam:5", "beam:50+mmi"]),
        Run("seq2seq", "dailydialog:seq2seq_small", budget),
        *(
            Run(name, f"dailydialog:{name}_small", budget, ["greedy", "beam:5"])
            for name in ("cvae", "hred", "vhred", "vhcr")
        ),
    ]


def get_study(variant: str = "paper") -> Study:
    if variant == "small":
        return Study(small_runs())
    if variant not in ("paper", *LANGUAGES):
        raise UserError(f"There is no study {variant}; {suggestion(variant, ['paper', 'small', *LANGUAGES])}")
    corpora = list(LANGUAGES) if variant == "paper" else [variant]
    pretraining = [
        Run(f"pretrain_{language}-{size}", f"pretrain_{language}:{size}", seeds=[0])
        for language in dict.fromkeys(LANGUAGES[corpus] for corpus in corpora)
        for size in ("lm12", "lm24")
    ]
    return Study(pretraining + [run for corpus in corpora for run in paper_runs(corpus)])
