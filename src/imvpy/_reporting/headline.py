"""The sentences of a result's headline, from its tables."""

import math
from collections.abc import Sequence
from typing import Protocol

import pandas as pd

from imvpy._reporting.formatting import (
    choose_decimals,
    format_decimal,
    format_interval,
    format_label,
    format_level,
    format_p_value,
)
from imvpy._types import Label

MAX_NAMED_MODELS = 6


NOT_CAUSAL = " That is predictive value, not a causal effect."


class OverallRow(Protocol):
    """A row of `Comparison.overall`."""

    model: Label
    baseline: Label
    imv: float
    ci_low: float
    ci_high: float


def join_names(names: Sequence[Label]) -> str:
    texts = [format_label(name) for name in names[:MAX_NAMED_MODELS]]
    if len(names) > MAX_NAMED_MODELS:
        texts.append(f"{len(names) - MAX_NAMED_MODELS:,} more")
    return " and ".join(filter(None, [", ".join(texts[:-1]), *texts[-1:]]))


def _format_p_clause(p_value: float) -> str:
    if p_value < 0.001:
        return "p < 0.001"
    return f"p = {format_p_value(p_value)}"


def describe_comparison(row: OverallRow, confidence_level: float, is_overall: bool) -> str:
    """State whether one model predicts better than its baseline."""
    model = format_label(row.model)
    baseline = format_label(row.baseline)
    if math.isnan(row.imv):
        return f"{model} has no IMV over {baseline}; the notes say why."
    decimals = choose_decimals([row.imv, row.ci_low, row.ci_high])
    estimate = f"IMV {format_decimal(row.imv, decimals)}"
    if is_overall:
        estimate = f"overall {estimate}"
    if math.isnan(row.ci_low):
        return f"Over {baseline}, {model} has an {estimate}, with too little data for an interval."
    interval = format_interval(row.ci_low, row.ci_high, decimals)
    numbers = f"({estimate}, {format_level(confidence_level)} interval {interval})"
    if row.ci_low <= 0 <= row.ci_high:
        return f"The data cannot tell {model} from {baseline} {numbers}."
    direction = "better" if row.imv > 0 else "worse"
    return f"{model} predicts {direction} than {baseline} {numbers}."


def describe_bet(model: Label, baseline: Label, imv: float) -> list[str]:
    """Interpret an IMV, unless it is NaN, as the return on a bet between the equivalent coins."""
    if math.isnan(imv):
        return []
    cents = f"{abs(100 * imv):.{choose_decimals([imv]) - 2}f}"
    verb = "lose" if imv < 0 else "win"
    return [
        f"In terms of equally predictable coins, a bet on {format_label(model)}'s coin at the fair "
        f"odds of {format_label(baseline)}'s is expected to {verb} {cents} cents on the dollar."
    ]


def describe_ranking(ranking: pd.DataFrame | None, is_brief: bool) -> list[str]:
    """State which models can be the best, from `Comparison.ranking`."""
    if ranking is None:
        return ["There are too many contrasts to test which model is best."]
    sentences = []
    unranked = ranking["model"][ranking["p_value"].isna()].tolist()
    if unranked:
        sentences.append(f"{join_names(unranked)} cannot be ranked; the notes say why.")
    ranking = ranking.dropna(subset="p_value")
    if len(ranking) < 2:
        return sentences
    best = ranking.iloc[0]
    second = ranking.iloc[1]
    retained = ranking["model"][ranking["among_best"]].tolist()
    rejected = ranking["model"][~ranking["among_best"]].tolist()
    if len(retained) == 1:
        p_clause = _format_p_clause(ranking["p_value"][1:].max())
        winner = format_label(best["model"])
        sentences.append(f"{winner} predicts better than {join_names(rejected)} ({p_clause}).")
    else:
        sentence = f"The data cannot tell which of {join_names(retained)} predicts best"
        if len(ranking) == 2:
            sentence += f" ({_format_p_clause(second['p_value'])})"
        sentences.append(f"{sentence}.")
        if rejected:
            sentences.append(f"{join_names(rejected)} can be ruled out.")
    if is_brief:
        return sentences
    return sentences + describe_bet(best["model"], second["model"], second["imv_of_best"])


def describe_many_comparisons(rows: Sequence[OverallRow]) -> str:
    """Count the models that predict better and worse than their common baseline."""
    n_better = sum(row.ci_low > 0 for row in rows)
    n_worse = sum(row.ci_high < 0 for row in rows)
    baseline = format_label(rows[0].baseline)
    return (
        f"Of {len(rows):,} models, {n_better:,} predict better than {baseline} and "
        f"{n_worse:,} worse, by intervals that do not allow for their number."
    )


def describe_heterogeneity(title: str, p_values: pd.Series, confidence_level: float) -> str:
    """State whether any IMV differs by the variable `title`, with Bonferroni's correction."""
    if p_values.empty:
        return f"There is too little data to say whether the gain differs by {title}."
    p_value = min(1.0, p_values.min() * len(p_values))
    predicate = f"differs by {title} ({_format_p_clause(p_value)})."
    is_rejected = p_value < 1 - confidence_level
    if len(p_values) == 1 and is_rejected:
        return f"The gain {predicate}"
    if len(p_values) == 1:
        return f"The data cannot tell that the gain {predicate}"
    if is_rejected:
        return f"At least one model's gain {predicate}"
    return f"The data cannot tell that any model's gain {predicate}"


def describe_attribution(
    table: pd.DataFrame, overall: pd.DataFrame, confidence_level: float, is_brief: bool
) -> str:
    """State the full model's IMV, and the features whose intervals are above zero."""
    is_multiclass = "contrast" in table
    (row,) = overall.assign(model="The model").itertuples()
    total = describe_comparison(row, confidence_level, is_multiclass)
    total = total.replace("tell The model", "tell the model")
    if table["imv"].isna().all():
        return f"{total} No Shapley value could be found; the notes say why."
    positive = table["feature"][table["ci_low"] > 0].unique().tolist()
    sentence = "No one feature's share is clear of zero"
    if positive:
        sentence = f"The share of {join_names(positive)} is clear of zero"
    if is_multiclass:
        sentence += " for some class"
    return f"{total} {sentence}.{'' if is_brief else NOT_CAUSAL}"
