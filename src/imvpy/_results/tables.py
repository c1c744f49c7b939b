"""A comparison's estimates as labelled tables."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from imvpy._core.entropy import LOG2, compute_imv_matrix
from imvpy._core.log_likelihood import average_folds, compute_mean_scores
from imvpy._inference.calibration import sum_calibration
from imvpy._inference.delta_method import average_contrasts
from imvpy._inference.estimates import Estimates, compute_fold_imv, estimate_covariance
from imvpy._inference.hypothesis_tests import (
    Ranking,
    compute_heterogeneity_p_value,
    compute_subgroup_differences,
    make_ranking_limit_error,
    rank_models,
)
from imvpy._inference.intervals import Intervals, compute_intervals
from imvpy._inference.overall import compute_overall_intervals
from imvpy._inference.snapshot import Snapshot
from imvpy._inference.statistics import ScoredSample, compute_statistics
from imvpy._inference.subgroup_mean import compute_mean_half_widths
from imvpy._inference.units import Units
from imvpy._results.diagnostics import BELOW_CHANCE_FOLDS, diagnose_comparison
from imvpy._types import Array, Label
from imvpy._validation.errors import InputError
from imvpy._validation.labels import GroupKeys, make_label_index
from imvpy._validation.parameters import Settings
lazy from imvpy._model_selection.out_of_fold import OutOfFoldPredictions
lazy from imvpy._results.metrics import compute_metrics

# A smaller fold can fall far below chance by sampling error alone, which needs no note.
_MIN_DIAGNOSED_FOLD_ROWS = 20


class SavedPredictions(NamedTuple):
    """What remains of predictions that were made elsewhere."""

    n_dropped: int
    # The histograms of `sum_calibration`, if they were requested.
    calibration_sums: Array | None = None
    # The rows, if they were all in memory.
    snapshot: Snapshot | None = None


class ComparisonTables:
    """Builds every table of a comparison. Rows run over comparisons, subgroups and contrasts."""

    def __init__(
        self,
        estimates: Estimates,
        intervals: Intervals,
        settings: Settings,
        source: OutOfFoldPredictions | SavedPredictions,
    ) -> None:
        self.estimates = estimates
        self.intervals = intervals
        self.settings = settings
        self.source = source
        self.plan = estimates.plan
        if isinstance(source, SavedPredictions):
            self.predictions = None
            self.n_dropped = source.n_dropped
            self.notes = diagnose_comparison(estimates, self.n_dropped, [])
        else:
            self.predictions = source
            self.n_dropped = source.data.n_dropped
            self.notes = diagnose_comparison(estimates, self.n_dropped, source.model_notes)
            for note in source.data.notes:
                self.notes.add(True, note)
            self._add_subgroup_notes(source)
        self.main_table = self._make_main_table()

    def _add_subgroup_notes(self, predictions: OutOfFoldPredictions) -> None:
        for note, mask, model_index in predictions.list_subgroup_notes():
            if model_index is None:
                self.notes.clear(mask)
            is_concerned = [model_index is None or model_index in pair for pair in self.plan.pairs]
            self.notes.add(np.array(is_concerned)[:, None, None] & mask, note)

    def _make_table(
        self, columns: Mapping[str, Array], keys: GroupKeys | None = None, by_model: bool = False
    ) -> pd.DataFrame:
        """Flatten (n_pairs, n_groups[, n_contrasts]) arrays, and put their labels first.

        `keys` identifies the groups, which by default are the subgroups. With `by_model`, the first
        axis runs over the models.
        """
        plan = self.plan
        shape = next(iter(columns.values())).shape
        pair_index, group_index, *contrast_index = np.indices(shape).reshape(len(shape), -1)
        if by_model:
            labels = {"model": make_label_index(plan.model_names).take(pair_index)}
        else:
            models = make_label_index(plan.get_model_name(pair.model) for pair in plan.pairs)
            baselines = make_label_index(plan.get_model_name(pair.baseline) for pair in plan.pairs)
            labels = {"model": models.take(pair_index), "baseline": baselines.take(pair_index)}
        if keys is None:
            keys = self.estimates.subgroup_moments.keys
        if keys.subgroups:
            labels["subgroup"] = _get_subgroup_labels(keys).take(group_index)
        if contrast_index and not plan.target.contrast.is_binary:
            labels["contrast"] = make_label_index(self.contrast_labels).take(contrast_index[0])
        values = {name: np.broadcast_to(array, shape).flatten() for name, array in columns.items()}
        return pd.DataFrame(labels | values, copy=False)

    @property
    def contrast_labels(self) -> list[Label]:
        target = self.plan.target
        return list(target.contrast.get_labels(target.classes))

    def list_subgroups(self) -> list[Label]:
        if not self.estimates.has_subgroups:
            raise InputError("by", "there are no subgroups. Compare with by=.")
        return list(_get_subgroup_labels(self.estimates.subgroup_moments.keys).tolist())

    def _make_main_table(self) -> pd.DataFrame:
        means = self.estimates.means
        folds = self.estimates.statistics.units.folds
        fold_columns = {} if folds is None else self._summarize_folds(folds)
        model_scores = np.array([means.scores[..., pair.model] for pair in self.plan.pairs])
        baseline_scores = np.array([means.get_baseline_scores(pair) for pair in self.plan.pairs])
        return self._make_table(
            {
                **self.intervals._asdict(),
                "n": means.counts.sum(-1).astype(np.int64),
                "log_loss": LOG2 - model_scores,
                "baseline_log_loss": LOG2 - baseline_scores,
                "note": self.notes.format_column().reshape(model_scores.shape),
                **fold_columns,
                "events": means.counts[..., 0].astype(np.int64),
                **self._summarize_replicates(),
            }
        )

    def _summarize_replicates(self) -> dict[str, Array]:
        estimates = self.estimates
        units = estimates.statistics.units
        if units.imputations is not None:
            fractions = [estimate.missing_information for estimate in estimates.covariances]
            return {"fmi": np.where(np.isnan(estimates.imv), np.nan, np.array(fractions))}
        if units.seeds is None:
            return {}
        imv, _ = compute_fold_imv(estimates, units.seeds)
        by_seed = imv.reshape(len(imv), estimates.n_subgroups, -1, imv.shape[-1])
        return {"seed_sd": by_seed.std(2, ddof=1)}

    def _summarize_folds(self, folds: Units) -> dict[str, Array]:
        """Return the mean and standard deviation over folds, and note folds that have no IMV."""
        means = self.estimates.means
        imv, is_scored = compute_fold_imv(self.estimates, folds)

        def sum_scored_folds(values: Array) -> Array:
            return folds.sum_by_subgroup(np.where(is_scored, values, 0.0), axis=1)

        with np.errstate(invalid="ignore", divide="ignore"):
            n_folds = sum_scored_folds(is_scored)
            mean = sum_scored_folds(imv) / n_folds
            variance = sum_scored_folds((imv - mean[:, folds.subgroup_index]) ** 2) / (n_folds - 1)
            fold_weights = np.add(*self.plan.target.contrast.split_totals(folds.sums.class_weights))
            rows_per_weight = means.counts.sum(-1) / means.total_weights
            fold_rows = fold_weights * rows_per_weight[folds.subgroup_index]
            standard_deviation = np.where(n_folds > 1, np.sqrt(variance), np.nan)
        is_below_chance = np.isnan(imv) & (fold_rows >= _MIN_DIAGNOSED_FOLD_ROWS)
        self.notes.add(sum_scored_folds(is_below_chance) > 0, BELOW_CHANCE_FOLDS)
        return {"fold_mean": mean, "fold_sd": standard_deviation}

    def make_fold_table(self) -> pd.DataFrame | None:
        folds = self.estimates.statistics.units.folds
        if folds is None or folds.keys.unit is None:
            return None
        imv, is_scored = compute_fold_imv(self.estimates, folds)
        fold_labels = folds.keys.unit.categories.take(folds.keys.unit.codes).to_numpy()
        columns = {"imv": np.where(is_scored, imv, np.nan), "fold": fold_labels[:, None]}
        table = self._make_table(columns, folds.keys)
        return table[[*table.columns[:-2], "fold", "imv"]]

    def count_units(self) -> dict[str, list[int]]:
        """Return the number of groups, periods and replicates that have weight, under those names."""
        units = self.estimates.statistics.units
        counts = {"groups": self.count_clusters()}
        for name in ("periods", "imputations", "seeds"):
            if (totals := getattr(units, name)) is not None:
                counts[name] = [_count_weighted_units(totals)]
        return {name: values for name, values in counts.items() if values}

    def count_clusters(self) -> list[int]:
        """Return the number of clusters with positive weight, for each clustering."""
        return list(map(_count_weighted_units, self.estimates.statistics.units.clusters))

    @cached_property
    def _overall_intervals(self) -> Intervals:
        if self.plan.target.contrast.is_binary:
            return Intervals(*(values[..., 0] for values in self.intervals))
        level = self.settings.confidence_level
        return compute_overall_intervals(self.estimates, self.plan.pairs, level)

    def make_overall_table(self) -> pd.DataFrame:
        return self._make_table(self._overall_intervals._asdict())

    def pool_subgroups(self) -> ComparisonTables:
        """Return the same comparisons on all rows."""
        if not self.estimates.has_subgroups:
            return self
        return self._pooled_tables

    @cached_property
    def _pooled_tables(self) -> ComparisonTables:
        if self.predictions is not None:
            # Without subgroups, the prevalence baseline is that of the training rows.
            return score_predictions(self.predictions.pool_subgroups(), self.settings)
        estimates = estimate_covariance(self.estimates.statistics.pool_subgroups())
        intervals = compute_intervals(estimates, self.settings.confidence_level)
        return ComparisonTables(estimates, intervals, self.settings, self.source)

    def change_baseline(self, baseline: Label) -> ComparisonTables:
        if self.predictions is None:
            raise InputError(
                "baseline", "compare() scores one baseline, so call it again with baseline=."
            )
        return score_predictions(self.predictions, replace(self.settings, baseline=baseline))

    @cached_property
    def ranking(self) -> Ranking | None:
        """The ranking, if there are no subgroups and it is within the limits."""
        return rank_models(self.estimates, self._overall_intervals, self.settings.confidence_level)

    def release_rows(self) -> None:
        """Finish all inference that reads the rows, which the caller may change afterwards."""
        if self.estimates.statistics.rows is None:
            return
        # Reading a cached property computes it.
        _ = self._overall_intervals
        if self.estimates.has_subgroups:
            self.pool_subgroups().release_rows()
        else:
            _ = self.ranking
        statistics = replace(self.estimates.statistics, rows=None)
        self.estimates = replace(self.estimates, statistics=statistics)

    def make_ranking_table(self) -> pd.DataFrame:
        pooled = self.pool_subgroups()
        estimates = pooled.estimates
        names = self.plan.model_names
        if pooled.ranking is None:
            raise make_ranking_limit_error()
        order, p_values = pooled.ranking
        log_losses = LOG2 - np.moveaxis(estimates.means.scores[..., : len(names)], -1, 0)
        return pd.DataFrame(
            {
                "model": make_label_index(names).take(order),
                "log_loss": average_contrasts(estimates, log_losses)[order, 0],
                "imv_of_best": self.compute_imv_matrix()[order[0], order],
                "p_value": p_values[order],
                "among_best": p_values[order] >= 1 - self.settings.confidence_level,
            }
        )

    def make_difference_table(self, reference_index: int | None) -> pd.DataFrame:
        if reference_index is None:
            reference_index = find_default_reference(self._overall_intervals)
        differences = compute_subgroup_differences(
            self.estimates, self._overall_intervals, reference_index, self.settings.confidence_level
        )
        table = self._make_table(differences._asdict())
        return drop_reference_rows(table, reference_index, self.estimates.n_subgroups)

    @cached_property
    def heterogeneity_p_values(self) -> list[float]:
        level = self.settings.confidence_level
        return [
            compute_heterogeneity_p_value(self.estimates, self._overall_intervals, index, level)
            for index in range(len(self.plan.pairs))
        ]

    def make_heterogeneity_table(self) -> pd.DataFrame:
        overall = self._overall_intervals
        level = self.settings.confidence_level
        # A subgroup with a constant outcome is skipped, but not one that is far below chance.
        is_scored = ~np.isnan(overall.imv) | ~np.isnan(self.estimates.means.prevalence).all(1)
        table = self.pool_subgroups().make_overall_table().drop(columns="p_value")
        mean_imv = average_folds(overall.imv.T, is_scored.T)
        below, above = compute_mean_half_widths(self.estimates, overall, is_scored, level)
        return table.assign(
            mean_imv=mean_imv,
            p_heterogeneity=self.heterogeneity_p_values,
            mean_ci_low=mean_imv - below,
            mean_ci_high=mean_imv + above,
        )

    def compute_imv_matrix(
        self, subgroup_index: int | None = None, contrast_index: int | None = None
    ) -> Array:
        """Return each model's IMV over each other. None pools subgroups, or averages contrasts."""
        subgroups = slice(None)
        if subgroup_index is not None:
            subgroups = slice(subgroup_index, subgroup_index + 1)
        score_sums = self.estimates.subgroup_moments.sums.scores[subgroups].sum(0)
        event_weights = self.estimates.means.event_weights[subgroups].sum(0)
        nonevent_weights = self.estimates.means.nonevent_weights[subgroups].sum(0)
        score_sums = score_sums[:, : len(self.plan.model_names)]
        scores = compute_mean_scores(score_sums, event_weights, nonevent_weights)
        if self.plan.untrained_mask is not None:
            is_untrained = np.broadcast_to(self.plan.untrained_mask, self.estimates.imv.shape[1:])
            scores[is_untrained[subgroups].any(0)] = np.nan
        matrices = compute_imv_matrix(scores)
        if contrast_index is not None:
            return np.asarray(matrices[contrast_index])
        by_contrast = np.moveaxis(matrices, 0, -1)
        contrast = self.plan.target.contrast
        return contrast.average_contrasts(by_contrast, event_weights, nonevent_weights)

    @property
    def has_rows(self) -> bool:
        """Whether the scored rows were kept, which an Accumulator and a Dask table do not do."""
        return not isinstance(self.source, SavedPredictions) or self.source.snapshot is not None

    def make_sample(self) -> ScoredSample:
        """Return the scored rows, or raise InputError if they are unavailable."""
        if not isinstance(self.source, SavedPredictions):
            return self.source.make_sample(self.settings)
        if self.source.snapshot is None:
            raise InputError(
                "predictions",
                "metrics() needs the rows, and a result from an Accumulator or a Dask table keeps "
                "only sums. Call compare() on a table in memory, such as data.compute(). The log "
                "loss is in .table.",
            )
        return self.source.snapshot.get_sample()

    def make_metrics_table(self) -> pd.DataFrame:
        """Return `Comparison.metrics`. Rows run over models, subgroups and contrasts."""
        return self._metrics_table.copy()

    @cached_property
    def _metrics_table(self) -> pd.DataFrame:
        sample = self.make_sample()
        if not self.estimates.has_subgroups:
            # `pool_subgroups` shares its source with the tables by subgroup.
            sample = sample._replace(metadata=replace(sample.metadata, subgroups=()))
        scores = self.estimates.means.scores[..., : len(self.plan.model_names)]
        log_losses = LOG2 - np.moveaxis(scores, -1, 0)
        source_rows = None if self.predictions is None else self.predictions.test_rows
        metrics = compute_metrics(sample, source_rows, log_losses, self.settings)
        return self._make_table(metrics, by_model=True)

    def compute_calibration_sums(self) -> Array | None:
        """Return the histograms of `sum_calibration`, or None if an Accumulator did not sum them."""
        if isinstance(self.source, SavedPredictions) and not self.has_rows:
            return self.source.calibration_sums
        return sum_calibration(self.make_sample().data)


def _count_weighted_units(units: Units) -> int:
    return int(np.count_nonzero(units.pool_subgroups().sums.class_weights.sum(1)))


def find_default_reference(overall: Intervals) -> int:
    """Return the index of the first subgroup that has a score."""
    return int(np.isfinite(overall.imv).any(0).argmax())


def drop_reference_rows(
    table: pd.DataFrame, reference_index: int, n_subgroups: int
) -> pd.DataFrame:
    """Finish a table of differences, whose rows cycle through the subgroups."""
    references = table["subgroup"].take([reference_index] * len(table)).array
    table.insert(list(table).index("subgroup") + 1, "reference", references)
    table = table[table.index % n_subgroups != reference_index]
    return table.rename(columns={"imv": "difference"}).reset_index(drop=True)


def score_predictions(predictions: OutOfFoldPredictions, settings: Settings) -> ComparisonTables:
    """Score finished fits again, as the last steps of `cross_compare` do."""
    statistics = compute_statistics(predictions.make_sample(settings))
    estimates = estimate_covariance(statistics, predictions.make_refit_sample(settings))
    intervals = compute_intervals(estimates, settings.confidence_level)
    return ComparisonTables(estimates, intervals, settings, predictions)


def make_prediction_table(predictions: OutOfFoldPredictions) -> pd.DataFrame:
    """Return the out-of-fold probabilities, in the order of the rows of X."""
    columns = make_label_index(predictions.model_names)
    classes = predictions.data.target.classes
    if len(classes) > 2:
        levels = [columns, make_label_index(classes)]
        columns = pd.MultiIndex.from_product(levels, names=["model", "class"])
    model_indices = range(len(predictions.model_names))
    values = np.column_stack([predictions.pool_probabilities(index) for index in model_indices])
    order, row_labels = _sort_pooled_rows(predictions)
    return pd.DataFrame(values[order], row_labels, columns)


def make_fold_column(predictions: OutOfFoldPredictions) -> pd.Series:
    """Return the fold number, from 1, of each row of `make_prediction_table`."""
    order, row_labels = _sort_pooled_rows(predictions)
    return pd.Series(predictions.fold_numbers[order], row_labels, name="fold")


def make_count_table(predictions: OutOfFoldPredictions) -> pd.DataFrame | None:
    """Return the outcome and the count of each row of `make_prediction_table`, if it has one."""
    data = predictions.data
    if data.metadata.frequencies is None:
        return None
    order, row_labels = _sort_pooled_rows(predictions)
    rows = predictions.test_rows[order]
    outcomes = make_label_index(data.target.classes).take(data.codes[rows])
    counts = data.metadata.frequencies[rows].astype(np.int64)
    return pd.DataFrame({"outcome": outcomes, "count": counts}, row_labels)


def _sort_pooled_rows(predictions: OutOfFoldPredictions) -> tuple[Array, pd.Index]:
    order = predictions.sort_pooled_rows()
    return order, predictions.row_labels[predictions.test_rows[order]]


def _get_subgroup_labels(keys: GroupKeys) -> pd.Index:
    """Return each group's subgroup label, which is a tuple if there are several variables."""
    columns = [factor.categories.take(factor.codes) for factor in keys.subgroups]
    if len(columns) == 1:
        return columns[0]
    return make_label_index(zip(*columns, strict=True))
