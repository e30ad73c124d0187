"""What is timed, and the targets."""

from dataclasses import dataclass

OUR_SIDES = OURS, OURS_INT8 = "jaxdialog", "jaxdialog-int8"
PEERS = TRANSFORMERS, CT2, CT2_INT8 = "transformers", "ctranslate2", "ctranslate2-int8"
SIDES = OUR_SIDES + PEERS
IGNORED = -100  # a target without weight, as torch spells it


@dataclass(frozen=True)
class Decoding:
    decoder: str
    float_target: float  # times the faster floating-point peer
    int8_target: float | None = None
    contexts: int | None = 192  # None: the whole test set
    batch: tuple[int, int] = (32, 512)  # the peers' contexts at once, on a CPU and on a GPU
    best_of: int = 1
    sides: tuple[str, ...] = SIDES
    unit = "contexts/s"

    def setting(self, name: str) -> float | None:
        """The decoder's number, if it is `name`."""
        kind, _, value = self.decoder.partition(":")
        return float(value) if kind == name else None

    @property
    def beam(self) -> int:
        return int(self.setting("beam") or 1)

    @property
    def samples(self) -> bool:
        return self.decoder.startswith("top")


@dataclass(frozen=True)
class Training:
    batch_tokens: tuple[int, int]  # on a CPU and on a GPU
    length: int | None  # of the bare step's rows, in which every token is a target; None: an epoch of dialogues
    float_target: float | None = None
    rate_target: float | None = None
    int8_target = None
    sides = (OURS, TRANSFORMERS)
    unit = "tokens/s"


JOBS: dict[str, Decoding | Training] = {
    "epoch": Training((2048, 16384), None, 2),
    "step": Training((2048, 2048), 256, 1.15),
    "greedy": Decoding("greedy", 3, 2),
    "topk": Decoding("topk:50", 3, 2),
    "topp": Decoding("topp:0.9", 3, 2),
    "beam": Decoding("beam:5", 5, 3, batch=(16, 128)),
    "best_of": Decoding("topk:50", 2, contexts=8, batch=(1, 1), best_of=32),
    "single": Decoding("greedy", 2, contexts=16, batch=(1, 1)),
    "long_step": Training((2048, 32768), 1024, rate_target=500_000),
    "test_set": Decoding("greedy", 10, contexts=None, sides=(OURS, TRANSFORMERS)),
}
# Each job's target holds only on the kind of machine that runs it by default.
CPU_JOBS = ("epoch", "step", "greedy", "topk", "topp", "beam", "best_of", "single")
GPU_JOBS = ("long_step", "epoch", "test_set")
