"""`fit_by`: a separate analysis in each level of a column."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from imvpy._api.preparation import FittingProblem, prepare_cross_validation
from imvpy._core.grouped_sums import list_group_rows
from imvpy._model_selection.cross_validation import (
    CrossValidationRunner,
    ExecutionOptions,
    FitError,
)
from imvpy._model_selection.introspection import is_splitter
from imvpy._model_selection.split import RepeatedFolds
from imvpy._progress import show_progress_bar
from imvpy._types import Label
from imvpy._validation.dataset import Dataset
from imvpy._validation.errors import InputError, Note, format_value
from imvpy._validation.labels import argsort_labels


def analyze_levels[Result](
    problem: FittingProblem,
    execution: ExecutionOptions,
    analyze: Callable[[CrossValidationRunner], Result],
    keeps_subgroups: bool = True,
) -> dict[Label, Result | Note]:
    """Return each level's result, in order, or the note that says why it has none."""
    cv = problem.split.cv
    if not isinstance(cv, int | np.integer | RepeatedFolds) and not is_splitter(cv):
        raise InputError("cv", "with fit_by, expected a number of folds or a splitter.")
    results: dict[Label, Result | Note] = {}
    errors = []
    specs = [spec.expect_subsets(problem.data, problem.fit_options) for spec in problem.specs]
    for label, data in _iter_levels(problem, execution.verbose):
        subject = f"The level {format_value(label)} could not be fitted."
        if data is None:
            results[label] = Note("unfitted_level", f"{subject} It has no complete rows.")
            continue
        data = replace(data, n_dropped=0, notes=())
        if not keeps_subgroups:
            data = replace(data, metadata=replace(data.metadata, subgroups=()))
        try:
            runner = prepare_cross_validation(
                problem._replace(data=data, specs=specs), execution._replace(verbose=False)
            )
            results[label] = analyze(runner)
        except (InputError, FitError) as error:
            # An invalid value is to be corrected, and is not a property of its level.
            if isinstance(error, InputError) and error.row is not None:
                raise
            errors.append(error)
            cause = error.note if isinstance(error, InputError) else Note("error", str(error))
            reason = cause.message[:1].upper() + cause.message[1:]
            results[label] = Note("unfitted_level", f"{subject} {reason}", cause.remedy)
    if all(isinstance(result, Note) for result in results.values()):
        raise errors[0]
    return results


def _iter_levels(
    problem: FittingProblem, verbose: bool | None
) -> Iterator[tuple[Label, Dataset | None]]:
    """Yield each level with its complete rows, if it has any."""
    assert problem.levels is not None
    metadata = problem.data.metadata
    kept = metadata.subgroups[0]
    by_copy = kept.codes.reshape(metadata.n_imputations, -1)
    if (by_copy != by_copy[0]).any():
        raise InputError(kept.name, "it differs among the imputed copies. Score its subgroups.")
    rows = list_group_rows(kept.codes)
    data_by_label = dict(zip(kept.categories.tolist(), problem.data.take_each(rows), strict=True))
    labels = problem.levels.categories
    with show_progress_bar("Fitting", len(labels), "level", verbose) as progress:
        for label in labels[argsort_labels(labels, problem.levels.ordered_categories)].tolist():
            yield label, data_by_label.pop(label, None)
            progress.update()
