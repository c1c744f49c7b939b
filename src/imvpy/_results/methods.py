"""The methods paragraph. Every sentence is derived from what the result holds."""

from collections.abc import Mapping, Sequence
from functools import reduce
from typing import NamedTuple
lazy from importlib.metadata import version

import numpy as np

from imvpy._inference.statistics import ObservationCounts, count_observations
from imvpy._inference.units import SamplingUnits
from imvpy._inference.variance import mark_nested_subgroups
from imvpy._reporting.formatting import format_label, format_level
from imvpy._reporting.headline import join_names
from imvpy._reporting.report import Censoring
from imvpy._results.tables import ComparisonTables
from imvpy._types import Label
from imvpy._validation.errors import format_count
from imvpy._validation.parameters import PREVIOUS, UNIFORM
lazy from imvpy._model_selection.fold_summary import summarize_folds
lazy from imvpy._model_selection.out_of_fold import OutOfFoldPredictions

# By topic, in the order of the paragraph. A topic that does not apply has an empty string.
type Sentences = dict[str, str]

_CONTRAST_DESCRIPTIONS = {
    "one_vs_rest": "Each class was scored against the rest.",
    "pairwise": "Each pair of classes was scored separately.",
    "threshold": "The ordered classes were scored at each threshold.",
}


class Levels(NamedTuple):
    """The levels of `fit_by`."""

    title: str
    n_levels: int
    n_fitted: int


class Analysis(NamedTuple):
    # One, or one for each level that was scored separately. They have the same settings.
    tables: Sequence[ComparisonTables]
    n_dropped: int
    levels: Levels | None = None

    def list_fits(self) -> list[OutOfFoldPredictions]:
        """Return each separate cross-validation. Saved predictions have none."""
        predictions = [tables.predictions for tables in self.tables if tables.predictions]
        return [fit for part in predictions for fit in part.list_fitted_parts()]


def describe_analysis(analysis: Analysis, censoring: Censoring | None) -> Sentences:
    tables = analysis.tables[0]
    counts = _count_scored_observations(analysis)
    sample = _describe_sample(analysis, counts)
    exclusions = _describe_exclusions(analysis, counts, censoring)
    return {
        "outcome": _describe_horizon(censoring),
        "sample": f"The analysis scored {sample}{exclusions}.",
        "contrast": _CONTRAST_DESCRIPTIONS.get(tables.plan.target.contrast.name, ""),
        "weights": _describe_weights(counts, censoring),
        "levels": _describe_levels(analysis.levels),
        "folds": _describe_folds(analysis),
        "baseline": _describe_baseline(tables),
        "estimates": _describe_projection(tables),
        "design": _describe_design(analysis, counts),
        "replicates": _describe_replicates(tables),
        "refit": _describe_refit_variance(analysis),
    }


def merge_sentences(by_result: Mapping[Label, Sentences]) -> Sentences:
    """State once what all results share, and label each other sentence with its results."""
    merged = {}
    for topic in next(iter(by_result.values())):
        labels_by_text: dict[str, list[str]] = {}
        for label, sentences in by_result.items():
            labels_by_text.setdefault(sentences[topic], []).append(format_label(label))
        if len(labels_by_text) == 1:
            (merged[topic],) = labels_by_text
            continue
        # Every sentence starts with a fixed word, so this never changes the case of a label.
        merged[topic] = " ".join(
            f"For {', '.join(labels)}, {text[0].lower()}{text[1:]}"
            for text, labels in labels_by_text.items()
            if text
        )
    return merged


def format_paragraph(sentences: Sentences) -> str:
    opening = (
        "Predictive accuracy was measured by the InterModel Vigorish (IMV; Domingue et al., 2025, "
        f"PLOS ONE 20(3) e0316491), computed with imvpy {version('imvpy')}."
    )
    return " ".join(filter(None, [opening, *sentences.values()]))


def _count_scored_observations(analysis: Analysis) -> ObservationCounts:
    # The statistics of `fit_by` include a placeholder row for each level that has no fit.
    counts = [
        count_observations(
            fit.data.metadata.take(fit.test_rows), len(fit.test_rows), fit.compute_repeat_counts()
        )
        for fit in analysis.list_fits()
    ]
    if not counts:
        return analysis.tables[0].estimates.statistics.observations
    return reduce(ObservationCounts.add, counts)


def _describe_horizon(censoring: Censoring | None) -> str:
    if censoring is None:
        return ""
    time = f"by time {censoring.horizon:g} of follow-up ({format_label(censoring.follow_up)})"
    if censoring.cause is None:
        return f"The outcome was the event {time}."
    return (
        f"The outcome was the event “{format_label(censoring.cause)}” {time}, with any competing "
        "event counted as a nonevent."
    )


def _describe_sample(analysis: Analysis, counts: ObservationCounts) -> str:
    first = analysis.tables[0]
    n_scored = counts.n_total - counts.n_zero_weight
    sample = format_count(n_scored, "observation")
    if first.predictions is not None and first.predictions.item_table is not None:
        n_items = len(first.predictions.item_table)
        sample = f"{format_count(n_scored, 'response')} to {format_count(n_items, 'item')}"
    if counts.has_frequencies:
        sample += " (aggregated in rows of counts or trials)"
    target = first.plan.target
    if not target.contrast.is_binary:
        classes = f"{len(target.classes):,} classes ({join_names(target.classes)})"
        return f"{sample} in {classes}"
    n_events = sum(tables.estimates.means.counts[..., 0].sum() for tables in analysis.tables)
    events = format_count(n_events, "event")
    event_label = target.class_labels[1] if target.class_labels else target.pos_label
    if event_label not in (None, 1):
        events += f" (“{format_label(event_label)}”)"
    if first.estimates.statistics.units.imputations is not None:
        events += " per imputation"
    return f"{sample} with {events}"


def _describe_exclusions(
    analysis: Analysis, counts: ObservationCounts, censoring: Censoring | None
) -> str:
    n_fitted = sum(
        count_observations(
            fit.data.metadata, len(fit.data), fit.data.metadata.compute_repeat_counts()
        ).n_total
        for fit in analysis.list_fits()
    )
    zero_weight = "with zero weight"
    if censoring is not None:
        zero_weight = "censored before the horizon (zero weight)"
        if censoring.has_sampling_weights:
            zero_weight = "censored before the horizon or with zero sampling weight"
    exclusions = {
        "dropped as incomplete": analysis.n_dropped,
        zero_weight: counts.n_zero_weight,
        "never held out": n_fitted - counts.n_total,
    }
    clauses = [
        f"{format_count(count, 'observation')} {reason}"
        for reason, count in exclusions.items()
        if round(count) > 0
    ]
    return f", excluding {join_names(clauses)}" if clauses else ""


def _describe_weights(counts: ObservationCounts, censoring: Censoring | None) -> str:
    if censoring is None:
        # From Python, these may be sampling weights, censoring weights or their product.
        return (
            "The observations were weighted by the supplied weights." if counts.has_weights else ""
        )
    weights = "the inverse of the Kaplan-Meier probability of remaining uncensored"
    if censoring.has_sampling_weights:
        weights = f"their sampling weights times {weights}"
    return f"The observations were weighted by {weights}."


def _describe_levels(levels: Levels | None) -> str:
    if levels is None:
        return ""
    level_count = format_count(levels.n_levels, "level")
    sentence = f"The models were fitted separately by {levels.title} ({level_count})"
    if n_failed := levels.n_levels - levels.n_fitted:
        sentence += f"; the counts omit {format_count(n_failed, 'level')} that could not be fitted"
    return f"{sentence}."


def _describe_folds(analysis: Analysis) -> str:
    fits = analysis.list_fits()
    if not fits:
        n_folds = _count_folds(analysis.tables[0])
        if n_folds > 1:
            return f"Saved predictions from {n_folds:,} cross-validation folds were scored without refitting."
        return "Saved predictions were scored without refitting."
    schemes = " or ".join(dict.fromkeys(map(_name_fold_scheme, fits)))
    return f"The scores were pooled over the held-out predictions of {schemes}."


def _count_folds(tables: ComparisonTables) -> int:
    folds = tables.estimates.statistics.units.folds
    return 0 if folds is None else len(folds.pool_subgroups())


def _name_fold_scheme(fit: OutOfFoldPredictions) -> str:
    data = fit.data
    scheme, n_folds, n_repeats = summarize_folds(fit.folds, data)
    if scheme in ("expanding_periods", "expanding_rows"):
        unit = scheme.removeprefix("expanding_")
        return f"{n_folds:,} expanding windows, each trained on all earlier {unit}"
    name = format_count(n_folds, "train-test split")
    if scheme == "k_fold":
        name = f"{n_folds:,}-fold cross-validation"
    if n_repeats > 1:
        name += f", repeated {n_repeats:,} times"
    if fit.item_table is not None:
        return f"{name}, holding out responses within persons"
    if data.groups is None:
        return f"{name}, holding out observations"
    held_out = "whole groups" if data.hold_out == "groups" else "observations within groups"
    if len(data.metadata.clusters) > 1:
        held_out += " of the first grouping"
    return f"{name}, holding out {held_out}"


def _describe_baseline(tables: ComparisonTables) -> str:
    plan = tables.plan
    index = plan.pairs[0].baseline
    if plan.is_model(index):
        return f"The baseline was the model “{format_label(plan.get_model_name(index))}”."
    if index is None and tables.estimates.has_subgroups:
        baseline = "the prevalence in each subgroup's scored observations"
    elif index is None:
        baseline = "the prevalence in the scored observations"
    elif plan.is_prevalence(index):
        baseline = "the prevalence in each fold's training data"
    elif plan.reference == UNIFORM:
        baseline = "a uniform distribution over the classes"
    else:
        baseline = f"a constant probability of {plan.reference:g}"
    if tables.settings.baseline == PREVIOUS and len(plan.pairs) > 1:
        return (
            f"Each model's baseline was the previous model, and the first model's was {baseline}."
        )
    return f"The baseline was {baseline}."


def _describe_projection(tables: ComparisonTables) -> str:
    subject = "IMV" if tables.plan.target.contrast.is_binary else "contrast"
    return (
        f"Each {subject}'s {format_level(tables.settings.confidence_level)} confidence interval is the "
        "projection of a confidence ellipse for the two mean log-likelihoods."
    )


def _count_strata(units: SamplingUnits) -> int:
    totals = units.clusters[0] if units.clusters else units.strata
    if totals is None or totals.keys.stratum is None:
        return 0
    return len(np.unique(totals.keys.stratum.codes))


def _describe_design(analysis: Analysis, counts: ObservationCounts) -> str:
    """State the sampling units and the estimator that `select_variance_estimator` uses for them."""
    first = analysis.tables[0]
    designs = [tables.estimates.statistics.units for tables in analysis.tables]
    units = designs[0]

    def format_range(values: Sequence[int], noun: str, plural: str = "") -> str:
        text = " to ".join(f"{value:,}" for value in sorted({min(values), max(values)}))
        text += f" {noun if max(values) == 1 else plural or noun + 's'}"
        return f"{text} per level" if len(designs) > 1 else text

    is_item_result = first.predictions is not None and first.predictions.item_table is not None
    nouns = ["person" if is_item_result else "group", "group"]
    cluster_counts = zip(*(tables.count_clusters() for tables in analysis.tables), strict=True)
    groups = list(map(format_range, cluster_counts, nouns, strict=False))
    n_strata = list(map(_count_strata, designs))
    strata = format_range(n_strata, "stratum", "strata")
    if units.periods is not None:
        n_periods = [tables.count_units()["periods"][0] for tables in analysis.tables]
        periods = format_range(n_periods, "period")
        serial = f"serial correlation over {periods} (equal-weighted cosine estimator)"
        clustering = f" and clustering in {groups[0]} (cluster jackknife)" if groups else ""
        return f"The variance allows for {serial}{clustering}."
    if len(groups) == 2:
        for inner, outer in ((0, 1), (1, 0)):
            pooled = (design.clusters[inner].pool_subgroups() for design in designs)
            if all(mark_nested_subgroups(clusters).all() for clusters in pooled):
                return (
                    f"The variance allows for clustering in {groups[outer]} (cluster jackknife), "
                    f"in which {groups[inner]} are nested."
                )
        return (
            f"The variance allows for crossed clustering in {groups[0]} and {groups[1]} "
            "(two-way cluster jackknife)."
        )
    if groups and any(n_strata):
        return f"The variance allows for clustering in {groups[0]}, sampled within {strata}."
    if groups:
        return f"The variance allows for clustering in {groups[0]} (cluster jackknife)."
    subject = "observations, even those of one row," if counts.has_frequencies else "rows"
    within = f" within {strata}" if any(n_strata) else ""
    return f"The {subject} are assumed independent{within}."


def _describe_replicates(tables: ComparisonTables) -> str:
    counts = tables.count_units()
    if "imputations" in counts:
        (n_imputations,) = counts["imputations"]
        return f"The log-likelihoods of {n_imputations:,} imputations were pooled by Rubin's rules."
    if "seeds" in counts:
        return (
            f"The log-likelihoods were averaged over {counts['seeds'][0]:,} training seeds, and the "
            "variance includes that between seeds."
        )
    return ""


def _describe_refit_variance(analysis: Analysis) -> str:
    adjustments = []
    for tables in analysis.tables:
        if tables.plan.has_sequential_folds or _count_folds(tables) < 2:
            continue
        has_refit_variance = tables.estimates.refit_sample is not None
        adjustments.append("includes a refit term" if has_refit_variance else "was doubled")
    if not adjustments:
        return ""
    return f"The variance {' or '.join(dict.fromkeys(adjustments))} to allow for dependence between folds."
