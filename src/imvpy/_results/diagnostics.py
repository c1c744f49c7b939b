"""Diagnostics: the notes that say when a number needs caution, and what to do about it."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np

from imvpy._core.entropy import LOG2, compute_prevalence_scores, is_far_below_chance
from imvpy._inference.estimates import Estimates, compute_standard_errors
from imvpy._inference.variance import count_clusters_by_stratum
from imvpy._types import Array, Label
from imvpy._validation.errors import PYTHON_OPTIONS, Note, format_count, format_value
from imvpy._validation.labels import Factor
from imvpy._validation.parameters import UNIFORM

_MIN_EVENTS = 10
_MIN_CLUSTERS = 30
_MIN_PERIODS = 30
# A score this many nats below chance gets a note at two standard errors; a smaller deficit at three.
_MATERIAL_DEFICIT = 0.02
# An out-of-fold log loss below this fraction of the prevalence's suggests target leakage.
_LEAKAGE_LOSS_RATIO = 0.02
# A numeric `by` looks continuous with more than this many fractional values, or with more than
# this many values whose subgroups are small.
_MAX_FRACTIONAL_SUBGROUPS = 10
_MAX_SMALL_SUBGROUPS = 20
_SMALL_SUBGROUP_ROWS = 50

_MORE_ROWS = "Use more rows, or merge small classes or subgroups."
BELOW_CHANCE_FOLDS = Note(
    "below_chance_folds",
    "Some folds on their own are too far below chance for an IMV, so fold_mean is NaN.",
    "Calibrate or regularise the model.",
)
_UNTRAINED = Note(
    "untrained",
    "A fold's training rows lack a class that this contrast needs, so there is no score.",
    "Merge the class with another or drop it.",
)
_SINGLE_CLUSTER = Note(
    "single_cluster",
    "This subgroup is a single group, so its interval is from its rows, and holds for that group "
    "alone.",
)
_SINGLE_PERIOD = Note(
    "single_period",
    "This subgroup is a single period, so its interval holds for that period alone.",
)
_IMPUTED_OUTCOME = Note(
    "imputed_outcome",
    "Some outcomes are imputed, which favours models that resemble the imputation model.",
    "Check the result on the rows whose outcome was observed.",
)
_NO_OVERALL_INTERVAL = Note(
    "no_overall_interval",
    "The overall score has no interval: with this many contrasts, it cannot be computed from batches.",
    "Pass all the rows to imvpy.compare() in one table in memory.",
)
_PADDED_CLASSES = Note(
    "padded_classes",
    "In each row, the uniform baseline excludes the classes to which every model gives probability 0.",
)
_POSSIBLE_PADDING = Note(
    "possible_padding",
    "If probabilities of 0 mark classes that a row does not allow, even a guess beats prevalence.",
    "In that case, use {uniform}.",
)
_CONSTANT_OUTCOME = Note(
    "constant_outcome", "The outcome does not vary in these rows, so there is no score.", _MORE_ROWS
)

type Mask = Array | bool | np.bool_


class RowNotes:
    """The notes of each row of a table. Rows with the same notes share one tuple."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self._note_sets: list[tuple[Note, ...]] = [()]
        self._set_index = np.zeros(shape, np.intp)

    def add(
        self,
        mask: Mask,
        note: Note | Callable[[Array], Note],
        values: Array | float = 0,
        pair_index: int | slice = slice(None),
    ) -> None:
        """Add one note to the masked rows of one or all comparisons.

        If `note` is a function, it is called once, with the masked rows' entries in `values`.
        """
        if not np.any(mask):
            return
        set_index = self._set_index[pair_index]
        mask = np.broadcast_to(mask, set_index.shape)
        if callable(note):
            note = note(np.broadcast_to(values, set_index.shape)[mask])
        previous_indices, inverse = np.unique(set_index[mask], return_inverse=True)
        set_index[mask] = len(self._note_sets) + inverse
        for index in previous_indices.tolist():
            self._note_sets.append(tuple(dict.fromkeys([*self._note_sets[index], note])))

    def clear(self, mask: Mask) -> None:
        self._set_index[np.broadcast_to(mask, self._set_index.shape)] = 0

    def list_distinct(self) -> list[Note]:
        """Return the notes in order of first appearance."""
        used_indices = dict.fromkeys(self._set_index.ravel().tolist())
        return list(dict.fromkeys(note for i in used_indices for note in self._note_sets[i]))

    def list_by_row(self) -> list[tuple[Note, ...]]:
        return [self._note_sets[index] for index in self._set_index.ravel().tolist()]

    def format_column(
        self, options: Mapping[str, str] = PYTHON_OPTIONS, separator: str = "\n"
    ) -> Array:
        """Return each row's notes as one string, in a flat object array."""
        used_indices, inverse = np.unique(self._set_index.ravel(), return_inverse=True)
        texts = [
            separator.join(note.format_message(options) for note in self._note_sets[index])
            for index in used_indices.tolist()
        ]
        return np.asarray(np.array(texts, object)[inverse])

    def format_footnotes(
        self, options: Mapping[str, str], max_rows: int | None
    ) -> tuple[list[str], list[str]]:
        """Return the footnote numbers of each of the first `max_rows` rows, and the footnotes."""
        numbers: dict[str, int] = {}
        references = []
        for index in self._set_index.ravel()[:max_rows].tolist():
            texts = [note.format_message(options) for note in self._note_sets[index]]
            row_numbers = [numbers.setdefault(text, len(numbers) + 1) for text in texts]
            references.append(",".join(map(str, row_numbers)))
        return references, [f"({number}) {text}" for text, number in numbers.items()]


def diagnose_comparison(
    estimates: Estimates, n_dropped: int, model_notes: Sequence[Sequence[Note]]
) -> RowNotes:
    """Return the notes of a table whose rows run over (n_pairs, n_subgroups, n_contrasts)."""
    notes = RowNotes(estimates.imv.shape)
    plan = estimates.plan
    standard_errors = compute_standard_errors(estimates)
    for pair_index, pair in enumerate(plan.pairs):
        add_note = partial(notes.add, pair_index=pair_index)
        for model_index in pair:
            if model_index is not None:
                _diagnose_below_chance(
                    add_note, estimates, model_index, standard_errors[model_index]
                )
                _diagnose_clipping(add_note, estimates, model_index)
        if plan.is_cross_validated and plan.target.contrast.is_binary:
            _diagnose_leakage(add_note, estimates, pair.model)
        _diagnose_sample_size(add_note, estimates, pair_index)
        _diagnose_padding(add_note, estimates, pair.baseline)
        if plan.untrained_mask is not None:
            add_note(plan.untrained_mask, _UNTRAINED)
        for model_index, fit_notes in enumerate(model_notes):
            for note in fit_notes:
                add_note(model_index in pair, note)
    for factor in estimates.subgroup_moments.keys.subgroups:
        if _looks_continuous(factor, estimates.means.counts):
            notes.add(True, _make_continuous_by_note(factor))
    _diagnose_periods(notes, estimates)
    if _has_imputed_outcome(estimates):
        notes.add(True, _IMPUTED_OUTCOME)
    if _lacks_overall_interval(estimates):
        notes.add(True, _NO_OVERALL_INTERVAL)
    if n_dropped:
        notes.add(True, make_dropped_note(n_dropped))
    return notes


def make_dropped_note(n_dropped: int) -> Note:
    message = f"Dropped {format_count(n_dropped, 'incomplete row')}."
    return Note("dropped", message, "Check that the rows kept are still representative.")


def _diagnose_below_chance(
    add_note: Callable[..., None], estimates: Estimates, model_index: int, standard_errors: Array
) -> None:
    plan = estimates.plan
    scores = estimates.means.scores[..., model_index]
    is_below = (scores < -2 * standard_errors) & (scores < -_MATERIAL_DEFICIT)
    # A training prevalence near one half always scores slightly below chance, most in small folds.
    if not plan.is_prevalence(model_index):
        is_below |= scores < -3 * standard_errors - 1e-12
    is_below |= is_far_below_chance(scores)
    if not is_below.any():
        return
    # A model that was fitted here cannot have its classes flipped.
    is_flipped = estimates.subgroup_moments.sums.flipped_scores[..., model_index] > 0
    is_flipped &= not plan.is_cross_validated

    flipped_remedy = "The columns may be flipped or out of order: check them against {classes}."
    if plan.target.contrast.is_binary:
        flipped_remedy = (
            "The event may be flipped: name the one that the probabilities are of with {positive}."
        )
    causes = (
        (~is_flipped, "It is miscalibrated for these rows: recalibrate or regularise it."),
        (is_flipped, flipped_remedy),
    )
    is_far = is_far_below_chance(scores)
    for has_cause, remedy in causes:
        make_note = partial(_make_below_chance_note, plan.get_model_name(model_index), remedy)
        add_note(is_below & has_cause & is_far, make_note, scores)
        add_note(is_below & has_cause & ~is_far, make_note, scores)


def _diagnose_clipping(
    add_note: Callable[..., None], estimates: Estimates, model_index: int
) -> None:
    name = estimates.plan.get_model_name(model_index)
    moments = estimates.subgroup_moments.sums
    is_scored = ~np.isnan(estimates.means.scores[..., model_index])
    # Under repeated cross-validation, a row that is clipped in any repeat counts as one.
    n_wrong = np.ceil(moments.n_certain_and_wrong[..., model_index] - 1e-6)
    n_clipped = np.ceil(moments.n_clipped[..., model_index] - 1e-6)
    add_note((n_wrong > 0) & is_scored, partial(_make_certain_and_wrong_note, name), n_wrong)
    if estimates.plan.reference == UNIFORM:
        # The classes that a row does not allow cannot occur.
        n_clipped -= np.ceil(moments.n_clipped[..., -1] - 1e-6)
    if estimates.plan.is_model(model_index):
        mask = (n_clipped > 0) & (n_wrong == 0) & is_scored
        add_note(mask, partial(_make_clipped_note, name), n_clipped)


def _diagnose_padding(
    add_note: Callable[..., None], estimates: Estimates, baseline_index: int | None
) -> None:
    """Note the classes that some rows may not allow, since every model gives them probability 0."""
    plan = estimates.plan
    if plan.target.contrast.is_binary or plan.is_model(baseline_index):
        return
    moments = estimates.subgroup_moments.sums
    if plan.reference == UNIFORM:
        add_note(moments.n_clipped[..., -1] > 0, _PADDED_CLASSES)
    elif not plan.is_cross_validated:
        is_padded = (moments.n_clipped > 0) & (moments.n_certain_and_wrong == 0)
        add_note(is_padded.all(-1), _POSSIBLE_PADDING)


def _diagnose_periods(notes: RowNotes, estimates: Estimates) -> None:
    periods = estimates.statistics.units.periods
    if periods is None:
        return
    n_periods = periods.sum_by_subgroup(periods.sums.class_weights.any(1, keepdims=True) * 1.0)
    is_single = (n_periods == 1) & (estimates.n_subgroups > 1)
    notes.add(is_single, _SINGLE_PERIOD)
    notes.add((n_periods < _MIN_PERIODS) & ~is_single, _make_few_periods_note, n_periods)


def _has_imputed_outcome(estimates: Estimates) -> bool:
    copies = estimates.statistics.units.imputations
    if copies is None:
        return False
    class_weights = copies.pool_subgroups().sums.class_weights
    return not np.allclose(class_weights, class_weights[0], rtol=1e-9, atol=0)


def _diagnose_leakage(
    add_note: Callable[..., None], estimates: Estimates, model_index: int
) -> None:
    log_loss = LOG2 - estimates.means.scores[..., model_index]
    null_log_loss = LOG2 - compute_prevalence_scores(estimates.means.prevalence)
    name = estimates.plan.get_model_name(model_index)
    note = Note(
        "leakage",
        f"{format_value(name)} predicts almost perfectly.",
        "Check that no feature gives the outcome away, such as one recorded after it.",
    )
    add_note(log_loss < _LEAKAGE_LOSS_RATIO * null_log_loss, note)


def _diagnose_sample_size(
    add_note: Callable[..., None], estimates: Estimates, pair_index: int
) -> None:
    plan = estimates.plan
    n_rarer = estimates.means.counts.min(-1)
    is_unscored = estimates.means.total_weights == 0
    if plan.is_prevalence(plan.pairs[pair_index].baseline) or not plan.target.contrast.is_binary:
        is_unscored |= n_rarer == 0
    add_note(is_unscored, _CONSTANT_OUTCOME)
    add_note((n_rarer < _MIN_EVENTS) & ~is_unscored, _make_few_events_note, n_rarer)

    clusters = estimates.statistics.units.clusters
    if not clusters:
        return
    estimate = estimates.covariances[pair_index]
    is_single = (estimate.n_units == 1) & (estimate.degrees_of_freedom > 0)
    add_note(is_single & ~is_unscored, _SINGLE_CLUSTER)
    has_few = (estimate.n_units < _MIN_CLUSTERS) & ~is_single & ~is_unscored
    add_note(has_few, _make_few_clusters_note, estimate.n_units)
    if clusters[0].keys.stratum is not None:
        n_singletons = int(np.count_nonzero(count_clusters_by_stratum(clusters[0]) == 1))
        add_note(n_singletons > 0, _make_singleton_strata_note(n_singletons))


def _lacks_overall_interval(estimates: Estimates) -> bool:
    """Return whether an overall score needs row-level products that were not kept."""
    statistics = estimates.statistics
    if estimates.plan.target.contrast.is_binary or statistics.has_row_products:
        return False
    if not statistics.supports_joint_inference:
        return True
    return estimates.n_subgroups > 1 and bool((estimates.covariances[0].n_units == 1).any())


def _looks_continuous(factor: Factor, counts: Array) -> bool:
    labels = factor.categories
    if labels.dtype.kind not in "iuf":
        return False
    if len(labels) > _MAX_FRACTIONAL_SUBGROUPS and (labels % 1).any():
        return True
    if len(labels) <= _MAX_SMALL_SUBGROUPS:
        return False
    return bool(np.median(counts.sum(-1)) < _SMALL_SUBGROUP_ROWS)


def _format_count_range(counts: Array, noun: str) -> str:
    """Return "3 rows" if all `counts` are 3, or else their range, such as "3 to 9 rows"."""
    largest = format_count(counts.max(), noun)
    if counts.min() == counts.max():
        return largest
    return f"{counts.min():,.0f} to {largest}"


def _make_continuous_by_note(factor: Factor) -> Note:
    name = factor.name if factor.variable_name is None else format_value(factor.variable_name)
    message = f"{name} has {len(factor.categories):,} values, and each is scored separately."
    return Note("continuous_by", message, "If it is continuous, cut it into a few bands.")


def _make_few_events_note(n_rows: Array) -> Note:
    message = (
        f"Too few events: the rarer outcome has {_format_count_range(n_rows, 'row')}, so the estimate and "
        "its interval are fragile."
    )
    return Note("few_events", message, _MORE_ROWS)


def _make_few_clusters_note(n_clusters: Array) -> Note:
    message = f"Too few groups: with {_format_count_range(n_clusters, 'group')}, the interval is unreliable."
    remedy = f"Sample {_MIN_CLUSTERS} or more, or treat the interval as approximate."
    return Note("few_clusters", message, remedy)


def _make_few_periods_note(n_periods: Array) -> Note:
    message = (
        f"Too few periods: with {_format_count_range(n_periods, 'period')}, the data say little "
        "about other periods."
    )
    return Note("few_periods", message, "For an interval that holds for these alone, omit {time}.")


def _make_singleton_strata_note(n_strata: float) -> Note:
    verb = "has" if n_strata == 1 else "have"
    message = f"{n_strata:,.0f} of the strata {verb} one cluster, which widens the interval."
    return Note("singleton_strata", message, "Merge each with a stratum like it.")


def _make_certain_and_wrong_note(model_name: Label, n_rows: Array) -> Note:
    message = (
        f"In {_format_count_range(n_rows, 'row')}, {format_value(model_name)} was certain and wrong: it "
        "gave probability 0 to what happened. Such rows are clipped at epsilon and can decide the "
        "score."
    )
    remedy = "Use unrounded probabilities, or smooth or calibrate the model."
    return Note("certain_and_wrong", message, remedy)


def _make_clipped_note(model_name: Label, n_rows: Array) -> Note:
    message = (
        f"{format_value(model_name)} gives a probability of 0 or 1 in {_format_count_range(n_rows, 'row')}. "
        "It was right in each, but one such error in new rows would lower its score sharply."
    )
    remedy = "Use unrounded probabilities, calibrate the model, or raise {epsilon}."
    return Note("clipped", message, remedy)


def _make_below_chance_note(model_name: Label, remedy: str, scores: Array) -> Note:
    effect = "and is scored as a fair coin, which flatters it"
    if is_far_below_chance(scores.max()):
        effect = "too far for an equivalent coin, so the IMV is NaN"
    deficits = " to ".join(dict.fromkeys([f"{-scores.max():.3g}", f"{-scores.min():.3g}"]))
    message = f"{format_value(model_name)} is below chance by {deficits} nats, {effect}."
    return Note("below_chance", message, remedy)
