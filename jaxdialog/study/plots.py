"""A report's plots, as SVG. The same results give the same bytes."""

import io
import re
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter

from jaxdialog.metrics.columns import TITLES
from jaxdialog.study.results import System, by_examples

_STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "jaxdialog",
    "text.parse_math": False,  # a run's name is text
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
}


class Plot(NamedTuple):
    name: str
    caption: str
    svg: str


def _svg(figure: Figure, lines: dict[str, Any]) -> str:
    figure.legend(list(lines.values()), list(lines), loc="outside right upper", frameon=False)
    figure.savefig(stream := io.StringIO(), format="svg", metadata={"Date": None, "Creator": None})
    return stream.getvalue()


def _curves(systems: Sequence[System], styles: dict[System, dict]) -> str:
    figure, lines = Figure((10, 3.8), layout="constrained"), {}
    panels = {"reply_nll": "Training NLL of a reply token", "valid_ppl": "Validation perplexity"}
    for axes, (key, title) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        for system in systems:
            name = system.name + " (a bound)" * system.summary.get("ppl_is_bound", False)
            for run in system.runs:
                # Step 0 is untrained, and would flatten the rest.
                if points := [point for point in run.curve(key) if point[0]]:
                    dots = "." if len(points) < 30 else ""
                    (lines[name],) = axes.plot(*np.transpose(points), marker=dots, linewidth=1, **styles[system])
        axes.set(xlabel="Step", ylabel=title)
    if axes.dataLim.ymax > 4 * axes.dataLim.ymin:
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter(LogFormatter())
        axes.yaxis.set_minor_formatter(LogFormatter(minor_thresholds=(2, 0.5)))
    return _svg(figure, lines)


def _by_k(system: System) -> dict[int, str]:
    """The labels of its plain top-k rows. Greedy is k = 1."""
    found = {1: "greedy"} if "greedy" in system.decoders else {}
    found |= {int(match[1]): label for label in system.decoders if (match := re.fullmatch(r"topk:(\d+)", label))}
    return dict(sorted(found.items()))


def _series(system: System, subset: str, key: str) -> tuple[np.ndarray, np.ndarray]:
    """Values as k grows, and how far their intervals reach below and above."""
    rows = [system.row(subset, label) for label in _by_k(system).values()]
    values = np.array([row[key] for row in rows])
    return values, np.abs(np.transpose([row["intervals"].get(key, [row[key]] * 2) for row in rows]) - values)


def _relevance(systems: Sequence[System], styles: dict[System, dict]) -> str:
    subsets = ["all", "unseen"] if systems[0].summary["unseen"]["examples"] else ["all"]
    figure, lines = Figure((10, 3.4 * len(subsets)), layout="constrained"), {}
    for subset, panels in zip(subsets, figure.subplots(len(subsets), 2, squeeze=False), strict=True):
        for key, axes in zip(("bleu", "b1"), panels, strict=True):
            for system in systems:
                (x, _), (y, errors) = _series(system, subset, "midist2"), _series(system, subset, key)
                lines[system.name] = axes.errorbar(x, y, errors, marker=".", elinewidth=0.5, **styles[system])
                for k, *point in zip(_by_k(system), x, y, strict=True) if system is systems[0] else ():
                    axes.annotate(f"k={k}", point, xytext=(3, 4), textcoords="offset points", fontsize=7)
            axes.set(xlabel=TITLES["midist2"], ylabel=TITLES[key], title=f"{subset} examples")
    return _svg(figure, lines)


def _length(systems: Sequence[System], styles: dict[System, dict]) -> str:
    figure, lines = Figure((7, 3.8), layout="constrained"), {}
    axes, ks = figure.subplots(), sorted({k for system in systems for k in _by_k(system)})
    for system in systems:
        series = _series(system, "all", "length")
        lines[system.name] = axes.errorbar(list(_by_k(system)), *series, marker=".", elinewidth=0.5, **styles[system])
    axes.set(xscale="log", xlabel="k (1 is greedy)", ylabel="Length", xticks=ks, xticklabels=list(map(str, ks)))
    axes.minorticks_off()
    return _svg(figure, lines)


def _plots(systems: Sequence[System]) -> Iterator[Plot]:
    styles = {
        system: {"color": f"C{place % 10}", "linestyle": ("-", "--", ":", "-.")[place // 10 % 4]}
        for place, system in enumerate(systems)
    }
    groups = by_examples(systems)
    others = [system for system in systems if not system.decoders]
    for corpus, members in (groups | {"other-runs": others}).items():
        if any(run.curve("valid_ppl")[1:] for system in members for run in system.runs):
            yield Plot(f"{corpus}-curves", f"{corpus}: learning curves, a line for each seed", _curves(members, styles))
    for corpus, members in groups.items():
        if sampled := [system for system in members if len(_by_k(system)) > 1]:
            caption = f"{corpus}: relevance against diversity as k grows, with 95% intervals"
            yield Plot(f"{corpus}-relevance", caption, _relevance(sampled, styles))
            yield Plot(f"{corpus}-length", f"{corpus}: length against k, with 95% intervals", _length(sampled, styles))


def draw(systems: Sequence[System]) -> list[Plot]:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the reader's own fonts draw the text
        return list(_plots(systems))
