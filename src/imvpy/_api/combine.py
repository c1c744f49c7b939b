"""Combine several results into one."""

from collections.abc import Mapping
from typing import Any

from imvpy._results.attribution import Attribution
from imvpy._results.combination import Combination
from imvpy._results.comparison import Comparison
from imvpy._validation.errors import InputError, format_list, format_value


def combine(
    results: Mapping[Any, Comparison] | Mapping[Any, Attribution], *, name: str = "outcome"
) -> Combination:
    """Put the results for several outcomes or cohorts in one table, figure and report.

    Nothing is pooled or refitted.

    Parameters
    ----------
    results : mapping
        Each result by its label. All must be comparisons, or all attributions.
    name : str, default "outcome"
        The name of the table's column of labels.

    Returns
    -------
    Combination
        It has ``table``, ``plot``, ``to_latex``, ``to_markdown`` and ``to_html``.

    Raises
    ------
    InputError
        If the results differ in kind or in confidence level, or already have a column `name`.

    See Also
    --------
    cross_compare : Its ``fit_by`` fits one outcome separately in each level of a column.

    Examples
    --------
    >>> from imvpy import compare
    >>> risk = {"model": [0.7, 0.6, 0.4, 0.3]}
    >>> results = {"death": compare([1, 1, 0, 0], risk), "relapse": compare([1, 0, 1, 0], risk)}
    >>> combine(results).table["outcome"].tolist()
    ['death', 'relapse']
    """
    if not isinstance(results, Mapping) or not results:
        raise InputError("results", 'expected results by their labels. Pass {"label": result}.')
    kind = Comparison if isinstance(next(iter(results.values())), Comparison) else Attribution
    for label, result in results.items():
        if not isinstance(result, kind):
            raise InputError(
                f"results[{format_value(label)}]",
                f"it is of type {type(result).__name__}. Give only results of compare and "
                "cross_compare, or only results of attribute.",
            )
        if not isinstance(name, str) or name in result.table:
            raise InputError(
                "name", f"{format_value(name)} cannot name a new column. Choose another."
            )
    levels = {result.view.confidence_level for result in results.values()}
    if len(levels) > 1:
        problem = f"their confidence levels are {format_list(sorted(levels))}. Use one for all."
        raise InputError("results", problem)
    return Combination(results, name)
