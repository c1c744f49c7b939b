"""A rounded result table, and its layout as plain text, Markdown, LaTeX and HTML."""

import html
import re
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import pandas as pd

from imvpy._reporting.formatting import (
    choose_decimals,
    escape_markdown,
    format_decimal,
    format_interval,
    format_label,
    format_level,
    format_p_value,
)
from imvpy._reporting.latex import escape_latex

LINE_WIDTH = 100
# Markdown's header rule needs three characters.
_MIN_COLUMN_WIDTH = 3
_LABEL_COLUMNS = ("model", "baseline", "subgroup", "contrast")


@dataclass(frozen=True)
class FormattedTable:
    """Left-aligned label columns, right-aligned number columns, and lines of text below them."""

    labels: dict[str, list[str]]
    numbers: dict[str, list[str]]
    footer: Sequence[str] = ()
    notes: Sequence[str] = ()

    @property
    def n_rows(self) -> int:
        return len(next(iter(self.numbers.values())))

    def _get_rows(self) -> list[list[str]]:
        """Return the header and then the body."""
        columns = self.labels | self.numbers
        return [list(columns), *(list(row) for row in zip(*columns.values(), strict=True))]

    def _get_lines_below(self) -> list[str]:
        return [*self.footer, *self.notes]

    def _pad_cells(self, rows: list[list[str]]) -> list[list[str]]:
        widths = [max(_MIN_COLUMN_WIDTH, *map(len, column)) for column in zip(*rows, strict=True)]
        aligners = [str.ljust] * len(self.labels) + [str.rjust] * len(self.numbers)
        return [
            [align(cell, width) for cell, width, align in zip(row, widths, aligners, strict=True)]
            for row in rows
        ]

    def to_text(self) -> str:
        lines = ["  ".join(row).rstrip() for row in self._pad_cells(self._get_rows())]
        if self._get_lines_below():
            lines.append("")
        for line in self._get_lines_below():
            lines.append(textwrap.fill(line, LINE_WIDTH, subsequent_indent="    "))
        return "\n".join(lines)

    def to_markdown(self) -> str:
        escaped = [[escape_markdown(cell) for cell in row] for row in self._get_rows()]
        header, *body = self._pad_cells(escaped)
        rule = [":".ljust(len(cell), "-") for cell in header[: len(self.labels)]]
        rule += [":".rjust(len(cell), "-") for cell in header[len(self.labels) :]]
        table = "\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *body))
        return "\n\n".join([table, *map(escape_markdown, self._get_lines_below())]) + "\n"

    def _format_latex_row(self, row: list[str]) -> str:
        cells = list(map(escape_latex, row))
        n_labels = len(self.labels)
        numbers = [re.sub(r"-(?=\d)", "$-$", cell) for cell in cells[n_labels:]]
        return " & ".join([*cells[:n_labels], *numbers]) + r" \\"

    def to_latex(self) -> str:
        header, *body = map(self._format_latex_row, self._get_rows())
        alignment = "l" * len(self.labels) + "r" * len(self.numbers)
        lines = [rf"\begin{{tabular}}{{{alignment}}}", r"\toprule", header, r"\midrule", *body]
        lines += [r"\bottomrule", r"\end{tabular}"]
        for line in self._get_lines_below():
            lines.append(rf"\par{{\footnotesize {escape_latex(line)}\par}}")
        return "\n".join(lines) + "\n"

    def _format_html_row(self, tag: str, row: list[str]) -> str:
        alignments = ["left"] * len(self.labels) + ["right"] * len(self.numbers)
        cells = [
            f'<{tag} style="text-align:{alignment}">{html.escape(cell)}</{tag}>'
            for cell, alignment in zip(row, alignments, strict=True)
        ]
        return f"<tr>{''.join(cells)}</tr>"

    def to_html(self) -> str:
        header, *body = self._get_rows()
        head = self._format_html_row("th", header)
        rows = "\n".join(self._format_html_row("td", row) for row in body)
        below = "".join(f"<p>{html.escape(line)}</p>" for line in self._get_lines_below())
        # The classes stop a notebook's MathJax from interpreting dollar signs in labels.
        return (
            '<div class="imv tex2jax_ignore mathjax_ignore">'
            f"<table><thead>{head}</thead>\n<tbody>{rows}</tbody></table>{below}</div>"
        )


def format_label_columns(table: pd.DataFrame, names: Sequence[str]) -> dict[str, list[str]]:
    """Return those of the columns `names` that `table` has, as text."""
    return {name: list(map(format_label, table[name])) for name in names if name in table}


def format_interval_column(
    table: pd.DataFrame, confidence_level: float, decimals: int
) -> dict[str, list[str]]:
    """Return the columns `ci_low` and `ci_high` as one column of text, under its heading."""
    limits = zip(table["ci_low"], table["ci_high"], strict=True)
    heading = f"{format_level(confidence_level)} interval"
    return {heading: [format_interval(low, high, decimals) for low, high in limits]}


def format_table(
    table: pd.DataFrame, confidence_level: float, headings: Mapping[str, str]
) -> FormattedTable:
    """Round the columns that `headings` names. `ci_low` stands for the whole interval."""
    decimals = choose_decimals(table.filter(regex="^(imv|ci_|difference)").to_numpy(float))
    numbers: dict[str, list[str]] = {}
    for name, heading in headings.items():
        column = table[name]
        if name == "ci_low":
            numbers |= format_interval_column(table, confidence_level, decimals)
        elif name.endswith("_ci_low"):
            limits = zip(column, table[name.replace("_low", "_high")], strict=True)
            numbers[heading] = [format_interval(low, high, decimals) for low, high in limits]
        elif name in ("p_value", "p_heterogeneity"):
            numbers[heading] = list(map(format_p_value, column))
        elif name == "fmi":
            numbers[heading] = [format_decimal(value, 2) for value in column]
        elif column.dtype.kind == "f":
            numbers[heading] = [format_decimal(value, decimals) for value in column]
        elif column.dtype.kind == "b":
            numbers[heading] = ["yes" if value else "no" for value in column]
        else:
            numbers[heading] = [f"{value:,}" for value in column.tolist()]
    return FormattedTable(format_label_columns(table, _LABEL_COLUMNS), numbers)
