"""Tables as Markdown, LaTeX, CSV and HTML. Every cell is escaped, so names and replies stay text."""

import base64
import csv
import html
import io
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from string import Template
from typing import Any

from jaxdialog.metrics.columns import TITLES
from jaxdialog.study.tables import Table

_LATEX = {character: "\\" + character for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # at the start of a row, these two would be read as part of the line break before it
    "*": "{*}",
    "`": r"\textasciigrave{}",
    "±": r"$\pm$",
    "≤": r"$\le$",
    "†": r"\dag{}",
    "–": "--",
    "\0": "{}",
}


def _flat(text: str) -> str:
    return " ".join(re.sub(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]", " ", text).split())


def markdown(tables: Sequence[Table]) -> str:
    def escaped(text: str) -> str:
        return re.sub(r"[\\`*\[\]<>|&~$@#]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.", r"\\\g<0>", _flat(text))

    def line(cells: Sequence[str]) -> str:
        return f"| {' | '.join(map(escaped, cells))} |"

    blocks = []
    for table in tables:
        rule = "|" + "---|" * table.labels + "---:|" * (len(table.columns) - table.labels)
        blocks += [f"### {escaped(table.title)}", "\n".join([line(table.columns), rule, *map(line, table.rows)])]
        blocks += [" ".join(table.notes)] * bool(table.notes)
    return "\n\n".join(blocks) + "\n"


def latex(tables: Sequence[Table]) -> str:
    def escaped(text: str) -> str:
        apart = re.sub(r"([-,'])(?=\1)", "\\1\0", _flat(text))  # TeX would join -- into a dash, and so on
        return apart.translate(str.maketrans(_LATEX))

    def line(cells: Sequence[str]) -> str:
        return " & ".join(map(escaped, cells)) + r" \\"

    lines = [
        "% For a document that begins as below. Replies in Chinese need xelatex and the ctex package too.",
        r"% \documentclass{article} \usepackage{booktabs,longtable} \usepackage[landscape,margin=1cm]{geometry}",
    ]
    for table in tables:
        figures = len(table.columns) - table.labels
        shape = "l" * table.labels + "r" * figures if figures else "l" * (table.labels - 1) + r"p{0.5\linewidth}"
        caption = escaped(" ".join([f"{table.title}.", *table.notes]))
        lines += ["", r"{\scriptsize\setlength{\tabcolsep}{3pt}\setlength{\LTcapwidth}{\linewidth}"]
        lines += [rf"\begin{{longtable}}{{{shape}}}", rf"\caption{{{caption}}} \\", r"\toprule"]
        lines += [line(table.columns), r"\midrule", r"\endhead", *map(line, table.rows)]
        lines += [r"\bottomrule", r"\end{longtable}}"]
    return "\n".join(lines) + "\n"


def _csv(rows: Sequence[Mapping[str, Any]], columns: Sequence[str]) -> str:
    def guarded(value: Any) -> Any:
        """A spreadsheet would run these as formulas."""
        return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(tuple("=+-@")) else value

    writer = csv.writer(stream := io.StringIO())
    writer.writerows([columns, *([guarded(row.get(column, "")) for column in columns] for row in rows)])
    return stream.getvalue()


def scores_csv(records: Sequence[dict[str, Any]], wanted: Sequence[str]) -> str:
    """One table, with both ends of each interval."""
    keys = [key for key in wanted or TITLES if any(key in record for record in records)]
    rows = [
        record
        | {key: round(record[key], 4) for key in keys if key in record}
        | {
            f"{key}_{end}": value
            for key, ends in record.get("intervals", {}).items()
            for end, value in zip(("low", "high"), ends, strict=True)
        }
        for record in records
    ]
    labels = "corpus split turns unit subset examples source run trained_on decoder seeds copied"
    return _csv(rows, [*labels.split(), *(key + end for key in keys for end in ("", "_low", "_high"))])


def tables_csv(tables: Sequence[Table]) -> str:
    """Of tables that have the same columns."""
    rows = [{"Table": each.title} | dict(zip(each.columns, row, strict=True)) for each in tables for row in each.rows]
    return _csv(rows, ["Table", *tables[0].columns])


def _html_table(table: Table) -> str:
    def cell(tag: str, place: int, text: str) -> str:
        if place < table.labels:
            return f'<{tag} class="words" dir="auto">{html.escape(_flat(text))}</{tag}>'
        value, sign, margin = html.escape(text).partition(" ±")
        return f"<{tag}>{value}" + f"<small>{sign}{margin}</small>" * bool(sign) + f"</{tag}>"

    def line(tag: str, cells: Sequence[str], source: str = "") -> str:
        return f'<tr class="{source}">{"".join(cell(tag, *each) for each in enumerate(cells))}</tr>'

    body = "\n".join(line("td", *each) for each in zip(table.rows, table.sources, strict=True))
    notes = f'<p class="notes">{html.escape(" ".join(table.notes))}</p>' * bool(table.notes)
    head = line("th", table.columns)
    return f'<div class="table"><table><thead>{head}</thead><tbody>{body}</tbody></table></div>{notes}'


def page(tables: Sequence[Table], plots: Sequence[tuple[str, str, str]], replies: Sequence[Table]) -> str:
    """One file that fetches nothing and runs no script. A plot is its file name, caption and SVG."""

    def figure(caption: str, svg: str) -> str:
        source, caption = base64.b64encode(svg.encode()).decode(), html.escape(caption)
        image = f'<img alt="{caption}" src="data:image/svg+xml;base64,{source}">'
        return f"<figure><figcaption>{caption}</figcaption>{image}</figure>"

    def folded(table: Table, is_open: bool) -> str:
        return (
            f"<details{' open' * is_open}><summary>{html.escape(table.title)}</summary>{_html_table(table)}</details>"
        )

    no_replies = "<p>None of these runs has kept its replies; <code>jaxdialog evaluate --keep</code> does that.</p>"
    return Template(Path(__file__).with_name("page.html").read_text(encoding="utf-8")).substitute(
        tables="\n".join(folded(table, True) for table in tables),
        plots="\n".join(figure(caption, svg) for _, caption, svg in plots),
        replies="\n".join(folded(table, place < 3) for place, table in enumerate(replies)) or no_replies,
    )
