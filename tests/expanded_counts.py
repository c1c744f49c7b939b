"""Tables of counts, and the expanded rows and folds that are equivalent to them."""

import numpy as np
import pandas as pd
from scipy.special import expit


def make_count_table(n_classes=2, n_rows=90, seed=0):
    """Return a table whose counts depend on its features, so that unweighted statistics differ."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=n_rows)
    z = rng.gamma(2, size=n_rows)
    site = rng.integers(12, size=n_rows)
    level = rng.choice(list("abcd"), n_rows)
    y = rng.binomial(n_classes - 1, expit(0.7 * x + 0.8 * np.sin(site) - 0.3))
    count = 1 + rng.poisson(8 * expit(2 * x) + 4 * (level == "a"))
    weight = rng.uniform(1, 5, n_rows) * np.sqrt(count)
    columns = {"x": x, "z": z, "site": site, "level": level}
    return pd.DataFrame(columns | {"y": y, "count": count, "weight": weight})


def expand_rows(table, result):
    """Return one row for each observation of a cross-validated `result`, and their folds."""
    parts = result.held_out_counts.assign(fold=result.folds.to_numpy())
    parts = parts.rename_axis("row").reset_index().sort_values(["row", "outcome", "fold"])
    parts = parts.loc[parts.index.repeat(parts["count"].astype(int))]
    rows = table.loc[parts["row"]].assign(y=parts["outcome"].to_numpy()).reset_index(drop=True)
    fold = parts["fold"].to_numpy()
    cv = [(np.flatnonzero(fold != k), np.flatnonzero(fold == k)) for k in np.unique(fold)]
    # Each observation's index in `result.predictions`.
    return rows.assign(part=parts.index), cv
