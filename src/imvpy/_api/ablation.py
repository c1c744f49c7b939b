"""`AblationIMV`: the directional IMV matrix of an ablation study."""

from collections.abc import Mapping, Sequence
from typing import Final

import numpy as np
import pandas as pd

from imvpy._api.metric import score_binary_models
from imvpy._core.entropy import compute_imv_matrix, is_far_below_chance, warn_below_chance
from imvpy._core.grouped_sums import map_threads
from imvpy._core.log_likelihood import ClassCodes
from imvpy._types import Array, ArrayLike, Label, Table
from imvpy._validation.arrays import check_alignment, check_length, check_not_empty, get_column
from imvpy._validation.errors import InputError, format_list, format_value
from imvpy._validation.labels import make_label_index
from imvpy._validation.matrices import read_aligned_matrices
from imvpy._validation.parameters import check_model_names
from imvpy._validation.probabilities import read_event_probabilities
from imvpy._validation.target import read_binary_outcome

# Above this row count, the variants' outcomes are compared on several threads.
_MAX_SERIAL_ROWS: Final = 100_000


class AblationIMV:
    """Compare variants of one binary classifier from their saved predictions.

    See Also
    --------
    compare : The same with intervals.

    References
    ----------
    Yan, Wang, Kanopka, Domingue and Rahal. arXiv 2610.29960. https://arxiv.org/abs/2610.29960

    Examples
    --------
    >>> tables = {"a": {"y": [1, 0], "p": [0.5, 0.5]}, "b": {"y": [1, 0], "p": [0.7, 0.4]}}
    >>> round(float(AblationIMV.calculate_imv_matrix(tables, "y", "p").loc["b", "a"]), 6)
    0.687083
    """

    @staticmethod
    def calculate_imv_matrix(
        predictions_dict: Mapping[Label, Table] | Mapping[str, Table],
        target_column: Label = "True Label",
        prob_column: Label = "Positive Probability",
        *,
        pos_label: Label = None,
    ) -> pd.DataFrame:
        """Return every variant's IMV over every other.

        Parameters
        ----------
        predictions_dict : mapping
            Each variant's table by its name. All must hold the same rows in the same order.
        target_column, prob_column : column name
            The outcome, and the probability of the event.
        pos_label : label, optional
            The event. 0/1, booleans, yes/no and true/false need none.

        Returns
        -------
        pandas.DataFrame
            Rows are the enhanced variants, and columns the baselines.

        Raises
        ------
        InputError
            If an input cannot be scored. The message names the argument, the row and the fix.
        """
        if not isinstance(predictions_dict, Mapping):
            raise InputError("predictions_dict", "expected a mapping from names to tables.")
        check_model_names(list(predictions_dict), "predictions_dict")
        tables = {
            f"predictions_dict[{format_value(name)}]": table
            for name, table in predictions_dict.items()
        }
        scores = _score_variants(tables, target_column, prob_column, pos_label)

        variant_names = make_label_index(predictions_dict)
        is_undefined = is_far_below_chance(scores)
        if is_undefined.any():
            warn_below_chance(f"The likelihood of {format_list(variant_names[is_undefined])}")
        matrix = compute_imv_matrix(scores)
        np.fill_diagonal(matrix, 0)
        return pd.DataFrame(matrix, index=variant_names, columns=variant_names, copy=False)

    @staticmethod
    def average_imv_matrices(matrices_list: Sequence[ArrayLike]) -> pd.DataFrame:
        """Return the mean of matrices that name the same models in the same order.

        Parameters
        ----------
        matrices_list : list of pandas.DataFrame
            One matrix for each seed or fold.

        Returns
        -------
        pandas.DataFrame
            The mean. A cell that is NaN in any matrix is NaN: skipping it would bias the mean
            upward.

        Raises
        ------
        InputError
            If the matrices' labels differ.
        """
        matrices = read_aligned_matrices(matrices_list, "matrices_list")
        mean = matrices.sum(axis=0) / len(matrices)
        first = matrices_list[0]
        if isinstance(first, pd.DataFrame):
            return pd.DataFrame(mean, index=first.index, columns=first.columns, copy=False)
        return pd.DataFrame(mean, copy=False)


def _score_variants(
    tables: Mapping[str, Table], target_column: Label, prob_column: Label, pos_label: Label
) -> Array:
    """Validate `tables`, and return each one's mean excess log-likelihood, shape (n_variants,).

    The keys of `tables` are the names by which error messages refer to them.
    """
    outcomes: dict[str, ClassCodes] = {}
    outcome_columns_to_align = []
    for argument, table in tables.items():
        column = get_column(table, target_column, argument)
        column_argument = f"{argument}[{format_value(target_column)}]"
        outcomes[argument] = read_binary_outcome(column, column_argument, pos_label)
        # A table's columns share one index, but each column of a mapping has a separate one.
        if isinstance(table, Mapping):
            outcome_columns_to_align.append((argument, column))
    probability_columns = {
        argument: get_column(table, prob_column, argument) for argument, table in tables.items()
    }

    first_argument = next(iter(tables))
    n_rows = len(outcomes[first_argument])
    check_not_empty(first_argument, n_rows)
    for argument, outcome in outcomes.items():
        check_length(argument, len(outcome), first_argument, n_rows)
    check_alignment([*outcome_columns_to_align, *probability_columns.items()])
    event_indicator = _read_common_outcome(outcomes)

    models = [
        read_event_probabilities(
            column, f"{argument}[{format_value(prob_column)}]", n_rows, first_argument
        )
        for argument, column in probability_columns.items()
    ]
    return np.array(score_binary_models(event_indicator, n_rows, models))


def _read_common_outcome(outcomes: Mapping[str, ClassCodes]) -> Array:
    """Return the first outcome's event indicator, shape (n_rows,). Raise if another differs."""
    first_argument, *other_arguments = outcomes
    event_indicator = outcomes[first_argument][:]

    def check_same_outcome(argument: str) -> None:
        is_different = outcomes[argument][:] != event_indicator
        if is_different.any():
            raise InputError(
                argument,
                f"its outcome differs from that of {first_argument}, so the tables are not "
                "aligned. Give every variant the same rows in the same order.",
                int(is_different.argmax()),
            )

    if len(event_indicator) > _MAX_SERIAL_ROWS:
        list(map_threads(check_same_outcome, other_arguments))
    else:
        for argument in other_arguments:
            check_same_outcome(argument)
    return event_indicator
