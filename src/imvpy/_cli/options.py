"""The options of each command.

Each field's docstring is its help text, and stays on one line because indentation would be printed.
``--help`` imports this module, so it must not import NumPy.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

from imvpy._cli.option_names import ITEMS_OPTION_NAMES

# Marks a field that cannot be set on the command line.
_NOT_PARSED = Parameter(parse=False)

type BuiltinModelName = Literal["logistic", "boosting", "forest"]

DEFAULT_MODEL: BuiltinModelName = "logistic"


@dataclass(kw_only=True)
class CommonOptions:
    """The options of every command."""

    outcomes: Annotated[list[str], Parameter(name="--outcome")]
    """Column of observed outcomes. Repeat it to analyse several, in one table and figure."""
    outcome: Annotated[str, _NOT_PARSED] = ""
    """The one of them that is being analysed."""
    positive: str | None = None
    """Label of the event, or of the cause among competing risks. Not needed for 0/1 or yes/no."""
    weight: str | None = None
    """Column of sampling weights."""
    frequency: str | None = None
    """Column of counts: the number of identical observations in each row."""
    trials: str | None = None
    """Column of numbers of trials. --outcome is then the number of successes."""
    time: str | None = None
    """Column of periods of a time series or panel: numbers, dates, months or quarters."""
    imputation: str | None = None
    """Column that labels stacked copies of multiply imputed data, such as .imp or _mi_m."""
    group: list[str] = field(default_factory=list)
    """Column of clusters of dependent rows, such as persons or sites. Repeat for two-way clustering."""
    strata: str | None = None
    """Column of survey strata. --group then identifies the primary sampling units."""
    follow_up: str | None = None
    """Column of times to the event or to censoring. Requires --horizon."""
    horizon: float | None = None
    """Prediction horizon: the outcome is the event by this time, in the unit of --follow-up."""
    id: str | None = None
    """Column of unique row identifiers. Several files, imputations and seeds are matched on it."""
    drop_missing: bool = False
    """Drop rows in which the outcome or another required value is missing, and report the count."""
    confidence_level: float = 0.95
    """Confidence level of the intervals."""
    format: Literal["table", "csv", "json", "markdown", "latex"] = "table"
    """Output format of the result."""
    plot: Path | None = None
    """Save the figure to this PNG, PDF or SVG file."""
    report: Path | None = None
    """Write a self-contained HTML report to this file."""
    encoding: str | None = None
    """Encoding of a text file, such as cp1250. UTF-8, UTF-16 and Windows-1252 are detected."""
    sheet: str | None = None
    """Worksheet to read, by name or by number starting at 1."""
    na: list[str] = field(default_factory=list)
    """Missing-value marker: TEXT for all columns, or COLUMN=TEXT for one. Repeatable."""
    decimal: Literal[".", ","] | None = None
    """Decimal separator, if it cannot be inferred from the file."""
    numeric: list[str] = field(default_factory=list)
    """Column to read as numeric, even if it has value labels. Repeatable."""
    categorical: list[str] = field(default_factory=list)
    """Column to read as categorical, such as a numeric code. Repeatable."""
    ignore: list[str] = field(default_factory=list)
    """Column to exclude from the features and the models. Repeatable."""
    independent: bool = False
    """Treat the rows as independent, even if they look like clusters, copies or a table of counts."""
    jobs: int | None = None
    """Number of parallel processes. -1 uses all cores."""
    scheduler: str | None = None
    """Address of a Dask scheduler to run on."""
    option_order: Annotated[list[str], _NOT_PARSED] = field(default_factory=list)
    """The command-line arguments in order, without any "=VALUE" suffix."""


@dataclass(kw_only=True)
class ScoringOptions(CommonOptions):
    """The options of the commands that compare models."""

    baseline: str = "prevalence"
    """Baseline: a model, a probability, prevalence, training_prevalence, uniform or previous (model)."""
    contrast: Literal["one_vs_rest", "pairwise", "threshold"] | None = None
    """How to split a multiclass outcome into binary contrasts. The default is one_vs_rest."""
    classes: Annotated[list[str], Parameter(consume_multiple=True)] = field(default_factory=list)
    """Class labels in order, such as low,mid,high."""
    by: list[str] = field(default_factory=list)
    """Column of subgroups to score separately. Repeatable."""
    epsilon: float = 1e-9
    """Clip probabilities to between epsilon and 1 - epsilon. The R package imv uses 1e-4."""
    target_width: float | None = None
    """Also estimate the sample size at which each interval would have this full width."""
    target_power: float | None = None
    """Also estimate the sample size that would give this power, such as 0.8."""
    target_imv: float | None = None
    """With --target-power, the true IMV to detect. The default is the estimate."""
    metrics: bool = False
    """Also print each model's log loss, Brier score, AUC and calibration. Holds all rows in memory."""

    @property
    def has_sample_size_target(self) -> bool:
        return (self.target_width, self.target_power, self.target_imv) != (None, None, None)


@dataclass(kw_only=True)
class FittingOptions(CommonOptions):
    """The options of the commands that fit models."""

    feature: list[str] = field(default_factory=list)
    """Feature column. Repeatable. The default is all columns except row numbers and identifiers."""
    fit_by: str | None = None
    """Column in each of whose levels, such as years, to run a separate analysis."""
    folds: int = 5
    """Number of cross-validation folds."""
    repeats: int = 1
    """Number of cross-validation repeats. More repeats make the result depend less on --seed."""
    hold_out: Literal["groups", "rows"] = "groups"
    """What each fold holds out: entire groups, or rows of groups that are also used in training."""
    seed: int = 0
    """Random seed for the folds and the models."""
    cache: Path | None = None
    """Directory in which to cache completed fits, so that an interrupted run can resume."""


@dataclass(kw_only=True)
class CompareOptions(ScoringOptions):
    """The options of ``imvpy compare``."""

    model: list[str] = field(default_factory=list)
    """Column of predicted probabilities. Repeatable. The default is every such column."""
    fold: str | None = None
    """Column of fold labels, for cross-validated predictions. The default is fold or Resample."""
    seed_column: str | None = None
    """Column of training seeds, in a file with one row for each --id and seed."""
    logits: bool = False
    """Read the predictions as logits instead of probabilities."""


@dataclass(kw_only=True)
class EvaluateOptions(ScoringOptions, FittingOptions):
    """The options of ``imvpy evaluate``."""

    model: list[BuiltinModelName] = field(default_factory=list)
    """Model to fit. Repeatable. The default is logistic."""
    formula: list[str] = field(default_factory=list)
    """Logistic regression formula: "sex + age", or with a name, "full = sex + age". Repeatable."""
    predictions: Path | None = None
    """Save the out-of-fold probabilities and their fold labels to this CSV file."""

    def interleave_models(self, models: Iterable[str], formulas: Iterable[str]) -> list[str]:
        """Merge one value per --model and one per --formula, in command-line order."""
        values = {"--model": iter(models), "--formula": iter(formulas)}
        return [next(values[option]) for option in self.option_order if option in values]


@dataclass(kw_only=True)
class AttributeOptions(FittingOptions):
    """The options of ``imvpy attribute``."""

    model: BuiltinModelName | None = None
    """Model to fit. The default is logistic."""
    formula: str | None = None
    """Logistic regression formula, such as "sex + age". Its terms are the features."""
    budget: int | None = None
    """Maximum number of feature subsets to fit. The default is all subsets, if that is fast."""
    imputation: Annotated[str | None, Parameter(show=False)] = None
    """Parsed only so that its error can give the remedy."""


@dataclass(kw_only=True)
class ItemsOptions(ScoringOptions, FittingOptions):
    """The options of ``imvpy items``."""

    outcome: Annotated[str, Parameter(name=ITEMS_OPTION_NAMES["outcome"])] = "resp"
    """Column of responses. A file without it is in wide format: one row per person, one column per item."""
    person: str = "id"
    """Column of person identifiers. Optional in wide format."""
    item: str = "item"
    """Column of item identifiers. --by item gives a result for each item."""
    feature: Annotated[list[str], Parameter(name=ITEMS_OPTION_NAMES["feature"])] = field(
        default_factory=list
    )
    """Items to use, such as N1,N2,N3. The default in wide format is all columns that no option names."""
    model: list[Literal["Rasch", "1PL", "2PL", "3PL", "graded", "partial_credit"]] = field(
        default_factory=list
    )
    """Model to fit. Repeatable. The default is Rasch, then 2PL (binary) or graded (ordinal)."""
    factor: list[str] = field(default_factory=list)
    """A dimension and its items, as name=a,b,c. Repeatable. Adds a multidimensional last model."""
    prior: list[str] = field(default_factory=list)
    """hierarchical (the default), none, or a fixed prior such as slope=lognormal,0,1. Repeatable."""
    prediction: Literal["posterior", "plug_in"] = "posterior"
    """Average over each person's posterior, or use its mean as R's mirt does."""
    baseline: str = "previous"
    """Baseline for each model: previous (the preceding model), prevalence, "item means", or a name."""
    contrast: Literal["one_vs_rest", "pairwise", "threshold"] | None = None
    """How to split more than two categories into binary contrasts. The default is threshold."""
    group: list[str] = field(default_factory=list)
    """Column that identifies clusters in addition to the person, such as a school."""
    drop_missing: bool = True
    """Rows with a missing response are always dropped, and their count is reported."""
    outcomes: Annotated[list[str], _NOT_PARSED] = field(default_factory=list)
    fit_by: Annotated[str | None, _NOT_PARSED] = None
    frequency: Annotated[str | None, _NOT_PARSED] = None
    trials: Annotated[str | None, _NOT_PARSED] = None
    time: Annotated[str | None, _NOT_PARSED] = None
    imputation: Annotated[str | None, _NOT_PARSED] = None
    follow_up: Annotated[str | None, _NOT_PARSED] = None
    horizon: Annotated[float | None, _NOT_PARSED] = None
    id: Annotated[str | None, _NOT_PARSED] = None
    hold_out: Annotated[Literal["groups", "rows"], _NOT_PARSED] = "rows"
    independent: Annotated[bool, _NOT_PARSED] = False
