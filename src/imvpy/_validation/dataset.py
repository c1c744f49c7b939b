"""The validated rows of an analysis: the outcome, the sampling metadata and any features."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, pairwise
from numbers import Integral
from typing import Literal, NamedTuple

import numpy as np

from imvpy._core.contrasts import Contrast
from imvpy._core.grouped_sums import apply_weights
from imvpy._core.log_likelihood import EPSILON, ScoringData
from imvpy._core.probability_sources import ProbabilitySource
from imvpy._types import Array, RowSelection, Table
from imvpy._validation.arrays import (
    check_alignment,
)
from imvpy._validation.counts import check_counts, read_successes
from imvpy._validation.errors import (
    MISSING_VALUE_REMEDY,
    InputError,
    Note,
)
from imvpy._validation.features import Features
from imvpy._validation.imputations import arrange_copies
from imvpy._validation.labels import (
    Factor,
    GroupKeys,
    combine_factors,
    factorize_labels,
)
from imvpy._validation.metadata import (
    Argument,
    MetadataArguments,
    MetadataReader,
    SampleMetadata,
)
from imvpy._validation.probabilities import check_weights
from imvpy._validation.target import NumericBinaryOutcome, Target

type HoldOut = Literal["groups", "rows"]

_MIN_REFIT_SAMPLE_ROWS = 300
_MIN_REFIT_SAMPLE_CLUSTERS = 30
# Up to this total, counts give the same refit sample as their expanded rows.
_MAX_PERMUTED_OBSERVATIONS = 1 << 20


@contextmanager
def map_error_rows(kept_rows: Array | None = None) -> Iterator[None]:
    """Report an InputError at its row's original index, and suggest dropping incomplete rows."""
    try:
        yield
    except InputError as error:
        row = error.row
        if kept_rows is not None and row is not None:
            row = int(kept_rows[row])
        remedy = error.note.remedy.replace(
            MISSING_VALUE_REMEDY, "Fill it in or drop the row with {drop}."
        )
        raise error.relocate(error.argument, row, remedy) from None


class DroppedUnits(NamedTuple):
    """In a stratified survey, the stratum and cluster of each dropped row that has them."""

    keys: GroupKeys
    frequencies: Array


@dataclass(frozen=True)
class Dataset:
    """Complete rows. `kept_rows` holds their original indices, unless they are all the rows.

    Imputed copies are consecutive and equally long. A row of counts may appear several times.
    """

    outcome: Factor | NumericBinaryOutcome
    metadata: SampleMetadata
    kept_rows: Array | None = None
    n_dropped: int = 0
    features: Features = field(default_factory=lambda: Features(None, []))
    # A batch's classes may be unresolved until later batches arrive.
    target: Target = field(default_factory=Target)
    # Whether folds hold out whole groups, or rows of groups that also occur in training.
    hold_out: HoldOut = "groups"
    dropped_units: DroppedUnits | None = None
    # Notes about the rows and the folds, which apply to every model.
    notes: tuple[Note, ...] = ()

    def __len__(self) -> int:
        return len(self.outcome)

    @cached_property
    def weights(self) -> Array | None:
        """The product of the sampling weights and the frequencies."""
        metadata = self.metadata
        if metadata.frequencies is None:
            return metadata.weights
        return apply_weights(metadata.weights, metadata.frequencies)

    def take(self, rows: Array) -> Dataset:
        """Select the row indices `rows`, which may repeat."""
        outcome = self.outcome
        if isinstance(outcome, NumericBinaryOutcome):
            outcome = factorize_labels(outcome.values, outcome.name)
        features = self.features
        if features.table is not None:
            features = features.select(rows)
        return replace(
            self,
            outcome=outcome.take(rows),
            metadata=self.metadata.take(rows),
            kept_rows=rows if self.kept_rows is None else self.kept_rows[rows],
            features=features,
        )

    def take_each(self, parts: Sequence[Array]) -> Iterator[Dataset]:
        """Yield `take` of each of `parts`. A table is much faster to slice than to gather from."""
        features = self.features.select(np.concatenate(parts))
        without_features = replace(self, features=Features(None, []))
        bounds = pairwise(accumulate(map(len, parts), initial=0))
        for rows, (start, stop) in zip(parts, bounds, strict=True):
            yield replace(without_features.take(rows), features=features.select(slice(start, stop)))

    def split_counts(self, counts: Array) -> tuple[Dataset, Array]:
        """Give each positive entry of the (n_rows, n_parts) `counts` a row, and return its part."""
        rows, parts = np.nonzero(counts)
        data = self.take(rows)
        frequencies = counts[rows, parts].astype(np.float64)
        return replace(data, metadata=replace(data.metadata, frequencies=frequencies)), parts

    def get_weights(self, rows: RowSelection) -> Array | None:
        if self.weights is None:
            return None
        return self.weights[rows]

    @cached_property
    def codes(self) -> Array:
        """Each row's class index. Of two classes, 1 is the event."""
        with map_error_rows(self.kept_rows):
            return self.target.encode_outcome(self.outcome)[slice(None)]

    @cached_property
    def groups(self) -> Factor | None:
        """The groups that the folds respect. Their codes do not depend on the order of the rows."""
        if not self.metadata.clusters:
            return None
        clusters = self.metadata.clusters[0].sort_categories()
        if self.metadata.strata is None:
            return clusters
        # A cluster's label may repeat across strata.
        codes, (_, distinct) = combine_factors([self.metadata.strata.sort_categories(), clusters])
        return replace(clusters, codes=codes, categories=clusters.categories[distinct.codes])

    @cached_property
    def estimator_labels(self) -> Array:
        """The label that estimators see for each class.

        It is the user's own, which `class_weight` may name, unless scikit-learn would reject it.
        """
        classes = self.target.classes
        are_integers = all(
            isinstance(label, Integral) or (isinstance(label, float) and label.is_integer())
            for label in classes
        )
        if are_integers or all(isinstance(label, str) for label in classes):
            return np.array(classes)
        return np.arange(len(classes))

    @cached_property
    def refit_sample(self) -> Array:
        """The rows of a fixed sample of whole groups, enough to estimate the refit variance.

        Without groups it is a sample of observations, and lists a row once for each that it holds.
        """
        rng = np.random.default_rng(0)
        frequencies = self.metadata.frequencies
        if self.groups is not None:
            group_sizes = np.bincount(self.groups.codes, frequencies)
            order = rng.permutation(len(group_sizes))
            n_groups = int(np.searchsorted(group_sizes[order].cumsum(), _MIN_REFIT_SAMPLE_ROWS))
            n_groups = max(_MIN_REFIT_SAMPLE_CLUSTERS, n_groups)
            return np.flatnonzero(np.isin(self.groups.codes, order[:n_groups]))
        boundaries = np.cumsum(np.ones(len(self)) if frequencies is None else frequencies)
        n_observations = int(boundaries[-1])
        n_sampled = _MIN_REFIT_SAMPLE_ROWS - 1
        if n_observations <= max(len(self), _MAX_PERMUTED_OBSERVATIONS):
            observations = rng.permutation(n_observations)[:n_sampled]
        else:
            observations = rng.choice(n_observations, n_sampled, replace=False)
        return np.searchsorted(boundaries, np.sort(observations), side="right")

    def get_fit_params(self, rows: RowSelection) -> dict[str, Array]:
        """Return the sampling weights and groups of `rows`, as arguments of scikit-learn's `fit`."""
        fit_params = {}
        if self.metadata.weights is not None:
            fit_params["sample_weight"] = self.metadata.weights[rows]
        if self.groups is not None:
            fit_params["groups"] = self.groups.codes[rows]
        return fit_params

    def sum_class_weights(self, rows: RowSelection) -> Array:
        """Return the total weight of each class in `rows`, as (n_classes,)."""
        return np.bincount(self.codes[rows], self.get_weights(rows), len(self.estimator_labels))

    def compute_prevalence(self, rows: Array) -> Array:
        """Return the class frequencies of `rows` as one row's prediction: (1,) or (1, n_classes)."""
        return self.convert_to_prevalence(self.sum_class_weights(rows)[None])

    def convert_to_prevalence(self, class_weights: Array) -> Array:
        """Convert (n, n_classes) `class_weights` to n predictions."""
        frequencies: Array = class_weights / class_weights.sum(axis=1, keepdims=True)
        if len(self.estimator_labels) == 2:
            return frequencies[:, 1]
        return frequencies

    def make_scoring_data(
        self,
        rows: RowSelection,
        models: Sequence[ProbabilitySource],
        contrast: Contrast | None = None,
        epsilon: float = EPSILON,
    ) -> ScoringData:
        """Pair the predictions in `models` with the outcomes of `rows`."""
        contrast = contrast or self.target.contrast
        return ScoringData(self.codes[rows], models, contrast, epsilon, self.get_weights(rows))


class MissingInputs(NamedTuple):
    """How to treat missing values, and where the models' inputs have them."""

    # "raise", "drop" or "impute". The last drops only the rows that lack an outcome.
    action: str
    # Each returns (n_rows,) masks: of the rows that lack an input that a model cannot do without,
    # and of those that lack any input.
    mark_required: Callable[[], Sequence[Array]]
    mark_all: Callable[[], Sequence[Array]]


def read_dataset(
    outcome: Factor | NumericBinaryOutcome,
    arguments: MetadataArguments,
    data: Table | None,
    other_inputs: Sequence[Argument],
    missing: MissingInputs,
) -> Dataset:
    """Validate the metadata against `outcome`, and its alignment with `other_inputs`.

    `outcome` must be a Factor if rows may be dropped, or if there are trials or imputations.
    """
    reader = MetadataReader(outcome, data)
    metadata = reader.read_metadata(arguments)
    trials = reader.read_counts("trials", arguments.trials)
    check_alignment([*other_inputs, *reader.columns])
    successes = None
    with map_error_rows():
        for name, counts in (("frequency_weight", metadata.frequencies), ("trials", trials)):
            if counts is not None:
                check_counts(counts, name, reader.column_names[name], missing.action == "drop")
        if trials is not None:
            assert isinstance(outcome, Factor)
            successes = read_successes(outcome, trials)

    dataset = _select_complete_rows(Dataset(outcome, metadata), trials, missing)
    with map_error_rows(dataset.kept_rows):
        if isinstance(dataset.outcome, Factor):
            dataset.outcome.require_complete(is_outcome=True)
        for _, factor in dataset.metadata.list_factors():
            factor.require_complete()
        if dataset.metadata.weights is not None:
            check_weights(dataset.metadata.weights, reader.column_names["sample_weight"])
    if trials is not None and successes is not None:
        dataset = _split_trials(dataset, np.column_stack([trials - successes, successes]))
    if dataset.metadata.periods is not None:
        periods = dataset.metadata.periods.sort_categories()
        dataset = replace(dataset, metadata=replace(dataset.metadata, periods=periods))
    return dataset


def _select_complete_rows(
    dataset: Dataset, trials: Array | None, missing: MissingInputs
) -> Dataset:
    """Drop the incomplete rows, those with a count of zero, and the original of imputed data."""
    metadata = dataset.metadata
    counts = metadata.frequencies
    if trials is not None:
        counts = apply_weights(counts, trials)
    if missing.action == "raise" and counts is None and metadata.imputations is None:
        return dataset
    is_dropped = _mark_dropped_rows(dataset, counts, missing)
    if counts is None and metadata.imputations is None and not is_dropped.any():
        return dataset
    # (n_imputations, n_observations)
    rows = np.arange(len(dataset))[None]
    if metadata.imputations is not None:
        assert isinstance(dataset.outcome, Factor)
        is_incomplete = np.any([dataset.outcome.codes < 0, *missing.mark_all()], axis=0)
        rows = arrange_copies(dataset.outcome, metadata, is_incomplete)
    is_dropped = is_dropped[rows].any(0)
    # A row whose count is missing is reported as one observation.
    frequencies = np.ones(len(dataset)) if counts is None else np.nan_to_num(counts, nan=1)
    is_empty = frequencies[rows[0]] == 0
    kept_rows = rows[:, ~is_dropped & ~is_empty].ravel()
    if len(kept_rows) == len(dataset) and metadata.imputations is None:
        return dataset

    dropped_rows = rows[0, is_dropped & ~is_empty]
    notes: tuple[Note, ...] = ()
    if missing.action == "impute" and len(dropped_rows):
        message = "The dropped rows have a missing outcome, which is never imputed."
        remedy = "If it is censored, dropping them biases the IMV: use {horizon}."
        notes = (Note("missing_outcome", message, remedy),)
    return replace(
        dataset.take(kept_rows),
        n_dropped=int(frequencies[dropped_rows].sum()),
        dropped_units=_find_dropped_units(metadata, dropped_rows, frequencies),
        notes=notes,
    )


def _mark_dropped_rows(dataset: Dataset, counts: Array | None, missing: MissingInputs) -> Array:
    if missing.action == "raise":
        return np.zeros(len(dataset), bool)
    assert isinstance(dataset.outcome, Factor)
    is_dropped = dataset.outcome.codes < 0
    if missing.action == "impute":
        return is_dropped
    for missing_mask in missing.mark_required():
        is_dropped |= missing_mask
    for _, factor in dataset.metadata.list_factors():
        is_dropped |= factor.codes < 0
    for values in (dataset.metadata.weights, counts):
        if values is not None:
            is_dropped |= np.isnan(values)
    return is_dropped


def _split_trials(dataset: Dataset, counts: Array) -> Dataset:
    """Give a row's failures and successes, the columns of the original rows' `counts`, a row each."""
    if dataset.kept_rows is not None:
        counts = counts[dataset.kept_rows]
    if dataset.metadata.frequencies is not None:
        counts = counts * dataset.metadata.frequencies[:, None]
    dataset, is_success = dataset.split_counts(counts)
    return replace(dataset, outcome=factorize_labels(is_success, dataset.outcome.name))


def _find_dropped_units(
    metadata: SampleMetadata, dropped_rows: Array, frequencies: Array
) -> DroppedUnits | None:
    if metadata.strata is None:
        return None
    keys = GroupKeys((), metadata.strata, next(iter(metadata.clusters), None))
    has_labels = np.all([factor.codes[dropped_rows] >= 0 for factor in keys.factors], axis=0)
    rows = dropped_rows[has_labels]
    if not len(rows):
        return None
    keys = keys.replace_factors([factor.take(rows) for factor in keys.factors])
    return DroppedUnits(keys, frequencies[rows])
