"""The result followed by its metrics or its sample sizes, as one document."""

import json
from collections.abc import Callable
from functools import partial
from typing import Any

import pandas as pd

from imvpy._cli.option_names import REMEDY_OPTIONS
from imvpy._cli.options import CompareOptions, ScoringOptions
from imvpy._reporting.formatting import format_csv
from imvpy._reporting.metrics_table import format_metrics_table
from imvpy._reporting.text_table import FormattedTable, format_label_columns
from imvpy._results.base import Result
from imvpy._results.combination import Combination
from imvpy._results.comparison import Comparison
from imvpy._results.sample_size import check_sample_size_design, read_sample_size_target


def check_sample_size_options(options: ScoringOptions) -> None:
    """Raise, before any fit, if the options alone rule out the table of sample sizes."""
    read_sample_size_target(
        options.target_width, options.target_power, options.target_imv, options.confidence_level
    )
    check_sample_size_design(
        {
            "seeds": isinstance(options, CompareOptions) and options.seed_column is not None,
            "imputations": options.imputation is not None,
            "time": options.time is not None,
            "groups": len(options.group) > 1,
        }
    )


def format_with_extra_tables(result: Result, options: ScoringOptions) -> str:
    """Return all the tables. CSV stacks them under a ``table`` column, and JSON is one object."""
    extras = {}
    if options.metrics:
        extras["metrics"] = _make_table(result, Comparison.metrics)
    if options.has_sample_size_target:
        targets: dict[str, Any] = {
            "width": options.target_width,
            "power": options.target_power,
            "imv": options.target_imv,
        }
        extras["sample_size"] = _make_table(
            result, partial(Comparison.estimate_sample_size, **targets)
        )
    if options.format == "csv":
        tables = {"result": result.view.make_export_table(REMEDY_OPTIONS), **extras}
        # With dtype object, counts stay integers beside the other tables' empty cells.
        stacked = pd.concat({name: table.astype(object) for name, table in tables.items()})
        return format_csv(stacked.droplevel(1).reset_index(names="table")).rstrip("\n")
    output = result.view.format_output(options.format, REMEDY_OPTIONS)
    if options.format == "json":
        document = {"result": json.loads(output)} | {
            name: _list_records(table) for name, table in extras.items()
        }
        return json.dumps(document, indent=2, default=str, allow_nan=False, ensure_ascii=False)
    parts = [output]
    for name, table in extras.items():
        if name == "metrics":
            formatted = format_metrics_table(table, options.confidence_level)
        else:
            formatted = _format_sample_sizes(table)
        formatters = {
            "table": formatted.to_text,
            "markdown": formatted.to_markdown,
            "latex": formatted.to_latex,
        }
        parts.append(formatters[options.format]().rstrip())
    return "\n\n".join(parts)


def _make_table(result: Result, make_table: Callable[[Comparison], pd.DataFrame]) -> pd.DataFrame:
    if isinstance(result, Combination):
        return result.view.stack_tables(
            [_make_table(part, make_table) for part in result.results.values()]
        )
    assert isinstance(result, Comparison)
    return make_table(result)


def _list_records(table: pd.DataFrame) -> object:
    # JSON has no infinity, which is the sample size where none suffices.
    values = table.astype(object).where(table.notna(), None)
    return values.mask(values == float("inf"), "Infinity").to_dict("records")


def _format_sample_sizes(table: pd.DataFrame) -> FormattedTable:
    sizes = table.filter(["n", "n_low", "n_high", "n_groups"])
    labels = format_label_columns(table, list(table.columns.drop(sizes.columns)))
    numbers = {str(name): [f"{value:,.0f}" for value in column] for name, column in sizes.items()}
    return FormattedTable(
        labels, numbers, ["The sample size needed, and its range under the pilot's error."]
    )
