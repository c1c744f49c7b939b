"""Scoring of saved predictions in batches: the engine of `compare` and `Accumulator`."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import reduce
from itertools import islice
from typing import NamedTuple

import numpy as np

from imvpy._core.log_likelihood import ScoringData
from imvpy._core.probability_sources import ProbabilitySource, SeedProbabilities
from imvpy._inference.baselines import make_fixed_baseline
from imvpy._inference.calibration import sum_calibration
from imvpy._inference.estimates import estimate_covariance
from imvpy._inference.intervals import compute_intervals
from imvpy._inference.snapshot import Snapshot
from imvpy._inference.statistics import (
    ComparisonPlan,
    ScoredSample,
    ScoreStatistics,
    add_statistics,
    compute_statistics,
)
from imvpy._inference.units import (
    DroppedRows,
    GroupedSums,
    count_dropped_rows,
    include_dropped_units,
)
from imvpy._results.tables import ComparisonTables, SavedPredictions
from imvpy._types import Array, Column, Label, PredictionsLike, Table
from imvpy._validation.class_columns import (
    check_column_order,
    compute_order_evidence,
    make_unresolved_classes_error,
)
from imvpy._validation.dataset import map_error_rows
from imvpy._validation.errors import InputError, format_list, format_value
from imvpy._validation.labels import Factor
from imvpy._validation.metadata import MetadataArguments
from imvpy._validation.parameters import PREVALENCE, Settings
from imvpy._validation.predictions import PredictionBatch, read_predictions
from imvpy._validation.target import Target, mark_event_labels
from imvpy._validation.undeclared_designs import (
    check_imputation_column,
    check_stacked_copies,
    is_contingency_table,
    make_contingency_table_error,
)

# The most probabilities to buffer while the class of each column is unresolved.
_MAX_PENDING_PROBABILITIES = 5_000_000


class _BatchSums(NamedTuple):
    """The sums of one or more batches."""

    statistics: ScoreStatistics
    calibration: Array | None
    # Each model's `compute_order_evidence`.
    order_evidence: Array
    # Whether every batch looks like a contingency table. A small one alone could by chance.
    is_contingency_table: bool
    # With `can_keep_rows`, the one batch. It refers to the caller's arrays.
    sample: ScoredSample | None = None


def _add_batch_sums(parts: Sequence[_BatchSums]) -> _BatchSums:
    if len(parts) == 1:
        return parts[0]
    histograms = [part.calibration for part in parts if part.calibration is not None]
    return _BatchSums(
        add_statistics([part.statistics for part in parts]),
        reduce(np.add, histograms) if len(histograms) == len(parts) else None,
        reduce(np.add, [part.order_evidence for part in parts]),
        all(part.is_contingency_table for part in parts),
    )


@dataclass(frozen=True)
class BatchScorer:
    """The batches scored so far. It is immutable, so a rejected batch changes nothing."""

    settings: Settings
    sums_calibration: bool = False
    # Whether there is one batch, whose arrays stay unchanged until `make_tables` returns.
    can_keep_rows: bool = False
    # The outcome labels seen so far.
    labels: tuple[Label, ...] = ()
    model_names: tuple[Label, ...] = ()
    # The optional inputs that every batch must have, by the names that errors give them.
    input_names: tuple[str, ...] = ()
    target: Target | None = None
    # Batches that cannot be scored until the target is resolved.
    pending: tuple[PredictionBatch, ...] = ()
    sums: tuple[_BatchSums, ...] = ()
    n_dropped: int = 0
    dropped_units: GroupedSums[DroppedRows] | None = None
    # Each argument's name, with whether its integer labels came as "numbers" or as "text".
    label_types: frozenset[tuple[str, str | None]] = frozenset()

    def add_batch(
        self,
        y: Column,
        predictions: PredictionsLike,
        data: Table | None,
        metadata_arguments: MetadataArguments,
    ) -> BatchScorer:
        check_imputation_column(data, metadata_arguments)
        batch = read_predictions(y, predictions, data, metadata_arguments, self.settings)
        if self.can_keep_rows and not batch.declares_rows:
            check_stacked_copies(batch.dataset, batch.list_columns)
        self.settings.get_model_pairs(list(batch.models))
        scorer = self._combine(self._wrap_batch(batch))
        if not scorer.pending or scorer.pending[-1] is not batch:
            return scorer
        # Probabilities are validated when read, and the caller may overwrite its arrays later.
        with map_error_rows(batch.dataset.kept_rows):
            for model in batch.list_probabilities():
                model.read(slice(None))
        return replace(scorer, pending=(*scorer.pending[:-1], deepcopy(batch)))

    def merge(self, other: BatchScorer) -> BatchScorer:
        for option, value in vars(self.settings).items():
            other_value = getattr(other.settings, option)
            if value != other_value:
                raise InputError(
                    "other",
                    f"its {option} is {format_value(other_value)}, not {format_value(value)}. Use "
                    "the same options.",
                )
        return self._combine(other)

    def _wrap_batch(self, batch: PredictionBatch) -> BatchScorer:
        dataset = batch.dataset
        dropped_units = count_dropped_rows(dataset.dropped_units)
        if not len(dataset):
            return BatchScorer(
                self.settings, n_dropped=dataset.n_dropped, dropped_units=dropped_units
            )
        factors = dataset.metadata.list_factors()
        input_names = [name for name, _ in factors]
        if dataset.metadata.weights is not None:
            input_names.insert(0, "sample_weight")
        if dataset.metadata.frequencies is not None:
            input_names.append("counts")
        if batch.get_class_tables():
            input_names.append("class columns")
        labels = []
        if isinstance(dataset.outcome, Factor):
            labels = dataset.outcome.categories.tolist()
        return BatchScorer(
            self.settings,
            labels=tuple(labels),
            model_names=tuple(batch.models),
            input_names=tuple(input_names),
            pending=(batch,),
            n_dropped=dataset.n_dropped,
            dropped_units=dropped_units,
            label_types=frozenset(
                (name, factor.get_integer_label_type()) for name, factor in factors
            ),
        )

    def _combine(self, other: BatchScorer) -> BatchScorer:
        if self.model_names and other.model_names:
            self._check_compatible(other)
        dropped = [part.dropped_units for part in (self, other) if part.dropped_units is not None]
        combined = BatchScorer(
            self.settings,
            self.sums_calibration,
            self.can_keep_rows,
            tuple(dict.fromkeys(self.labels + other.labels)),
            self.model_names or other.model_names,
            self.input_names or other.input_names,
            self.target or other.target,
            self.pending + other.pending,
            self.sums + other.sums,
            self.n_dropped + other.n_dropped,
            GroupedSums.add(dropped) if dropped else None,
            self.label_types | other.label_types,
        )
        return _score_pending(combined)

    def _check_compatible(self, other: BatchScorer) -> None:
        # Sums are indexed by model, so scored batches must also list the models in one order.
        is_reordered = bool(other.sums) and self.model_names != other.model_names
        if set(self.model_names) != set(other.model_names) or is_reordered:
            raise _make_mismatch_error("models", self.model_names, other.model_names)
        if self.input_names != other.input_names:
            raise _make_mismatch_error("inputs", self.input_names, other.input_names)
        if self.target and other.target and self.target != other.target:
            raise _make_mismatch_error("classes", self.target.classes, other.target.classes)
        label_types = self.label_types | other.label_types
        for argument_name, label_type in label_types:
            if label_type == "text" and (argument_name, "numbers") in label_types:
                raise InputError(
                    argument_name,
                    "its labels are numbers in one batch and text in another, so that 7 and '7' "
                    "would be counted apart. Give every batch the same type, such as str.",
                )

    def make_tables(self) -> ComparisonTables:
        """Compare the models on all batches so far."""
        if self.pending:
            raise _make_unresolved_error(self)
        if self.target is None or not self.sums:
            reason = "the input is empty"
            if self.n_dropped:
                reason = f"all {self.n_dropped:,} are incomplete"
            raise InputError(
                "y", f"there are no rows to score: {reason}. Pass at least one complete row."
            )
        sums = _add_batch_sums(self.sums)
        if sums.is_contingency_table:
            raise make_contingency_table_error()
        check_column_order(self.target.classes, self.model_names, sums.order_evidence)
        units = include_dropped_units(sums.statistics.units, self.dropped_units)
        estimates = estimate_covariance(replace(sums.statistics, units=units))
        intervals = compute_intervals(estimates, self.settings.confidence_level)
        snapshot = None
        if sums.sample is not None:
            snapshot = Snapshot.from_sample(sums.sample._replace(dropped_units=self.dropped_units))
        source = SavedPredictions(self.n_dropped, sums.calibration, snapshot)
        tables = ComparisonTables(estimates, intervals, self.settings, source)
        tables.release_rows()
        return tables


def _score_pending(scorer: BatchScorer) -> BatchScorer:
    """Score the pending batches, if the target is resolved."""
    target = scorer.target or _resolve_target(scorer)
    if target is None:
        return scorer
    sums = [*scorer.sums, *(_sum_batch(scorer, target, batch) for batch in scorer.pending)]
    if not target.class_labels and scorer.labels:
        # Raises InputError unless the labels of all batches together are binary.
        mark_event_labels(scorer.labels, target.pos_label, "y")
    # Adding only when the new sums outnumber the first keeps the total time linear in the groups.
    first_size, *later_sizes = [part.statistics.count_groups() for part in sums]
    if sum(later_sizes) >= first_size:
        sums = [_add_batch_sums(sums)]
    return replace(scorer, target=target, pending=(), sums=tuple(sums))


def _resolve_target(scorer: BatchScorer) -> Target | None:
    """Return the target, or None if later batches may yet show the class of each column."""
    if not scorer.pending:
        return None
    first = scorer.pending[0]
    models = first.list_probabilities()
    target = Target.from_predictions(first.dataset.outcome, scorer.labels, models, scorer.settings)
    if target is not None:
        return target
    tables = [table.values for batch in scorer.pending for table in batch.get_class_tables()]
    has_too_many_labels = len(scorer.labels) > tables[0].shape[1]
    if has_too_many_labels or sum(table.size for table in tables) > _MAX_PENDING_PROBABILITIES:
        raise _make_unresolved_error(scorer)
    return None


def _sum_batch(scorer: BatchScorer, target: Target, batch: PredictionBatch) -> _BatchSums:
    settings = scorer.settings
    dataset = batch.dataset
    outcome = dataset.outcome
    names = list(scorer.model_names)
    pairs = settings.get_model_pairs(names)
    reference = settings.get_reference(names)
    plan = ComparisonPlan(names, pairs, target, settings.epsilon, reference=reference)
    with map_error_rows(dataset.kept_rows):
        codes = target.encode_outcome(outcome)
        sources = _align_models(target, batch, names)
        if reference != PREVALENCE:
            sources.append(
                make_fixed_baseline(reference, sources[:], target.contrast, len(dataset))
            )
        repeat_counts = dataset.metadata.compute_repeat_counts()
        data = ScoringData(
            codes, sources, target.contrast, settings.epsilon, dataset.weights, repeat_counts
        )
        sample = ScoredSample(data, dataset.metadata, plan)
        statistics = compute_statistics(sample, scorer.can_keep_rows, releases_rows=True)
        calibration = sum_calibration(data) if scorer.sums_calibration else None
    order_evidence = np.zeros(len(names))
    if target.class_labels and not settings.classes and isinstance(outcome, Factor):
        for index, name in enumerate(names):
            first_seed = batch.models[name][0]
            order_evidence[index] = compute_order_evidence(target.class_labels, outcome, first_seed)
    is_table = not batch.declares_rows and is_contingency_table(dataset, batch.list_columns)
    kept_sample = sample if scorer.can_keep_rows else None
    return _BatchSums(statistics, calibration, order_evidence, is_table, kept_sample)


def _align_models(
    target: Target, batch: PredictionBatch, names: Sequence[Label]
) -> list[ProbabilitySource]:
    """Return one source for each of the models `names`, with its columns in the target's order."""
    probabilities = [seed for name in names for seed in batch.models[name]]
    aligned = iter(target.align_models(probabilities, batch.dataset.outcome.name))
    by_model = [list(islice(aligned, len(batch.models[name]))) for name in names]
    return [seeds[0] if len(seeds) == 1 else SeedProbabilities(seeds) for seeds in by_model]


def _make_mismatch_error(
    noun: str, previous: Sequence[object], current: Sequence[object]
) -> InputError:
    return InputError(
        "The batch",
        f"its {noun} are [{format_list(current)}], but earlier ones were [{format_list(previous)}]. "
        f"Give the same {noun}, in the same order, each time.",
    )


def _make_unresolved_error(scorer: BatchScorer) -> InputError:
    first = scorer.pending[0]
    table = first.get_class_tables()[0]
    return make_unresolved_classes_error(scorer.labels, table, first.dataset.outcome.name)
