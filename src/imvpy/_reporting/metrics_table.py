"""The table of `Comparison.metrics`, rounded."""

import pandas as pd

from imvpy._reporting.formatting import choose_decimals, format_decimal
from imvpy._reporting.text_table import FormattedTable, format_interval_column, format_label_columns

_DECIMALS = 3
_FOOTER = "The calibration intercept is fitted with the slope fixed at 1."


def format_metrics_table(metrics: pd.DataFrame, confidence_level: float) -> FormattedTable:
    """Round the metrics. Every column before `log_loss` is a label."""

    def format_column(name: str, decimals: int) -> list[str]:
        return [format_decimal(value, decimals) for value in metrics[name]]

    labels = metrics.iloc[:, : list(metrics).index("log_loss")].astype(object)
    labels = labels.where(labels.notna(), "")
    limits = metrics.rename(columns=lambda name: name.removeprefix("recalibration_"))
    imv_decimals = choose_decimals(limits[["ci_low", "ci_high"]].abs().max(axis=1))
    loss_decimals = choose_decimals(metrics["brier"])
    numbers = {
        "log loss": format_column("log_loss", loss_decimals),
        "Brier": format_column("brier", loss_decimals),
        "AUC": format_column("auc", _DECIMALS),
        "intercept": format_column("calibration_intercept", _DECIMALS),
        "slope": format_column("calibration_slope", _DECIMALS),
        "recalibration IMV": format_column("recalibration_imv", imv_decimals),
        **format_interval_column(limits, confidence_level, imv_decimals),
    }
    return FormattedTable(format_label_columns(labels, list(labels)), numbers, [_FOOTER])
