"""Seeded data sets of 600 rows that several test modules share. Tests must not modify them."""

import numpy as np
import pandas as pd
import reference

N_ROWS = 600
ROWS = np.arange(N_ROWS)

# A binary outcome, with predictions from a weak model (OLD) and from the true one (NEW).
Y, OLD, NEW = reference.make_binary_data(N_ROWS)
MODELS = {"old": OLD, "flat": np.full(N_ROWS, 0.5), "new": NEW, "near": (NEW + OLD) / 2}

_rng = np.random.default_rng(0)
WEIGHTS = _rng.lognormal(0, 0.5, N_ROWS)
GROUPS = ROWS % 50

# Three imbalanced classes, with predictions from a weak model and from the true one.
_probabilities = _rng.dirichlet([0.7, 1.5, 4], N_ROWS)
CLASS_CODES = reference.sample_classes(_probabilities, _rng)
CLASS_MODELS = {"weak": (_probabilities + _probabilities.mean(0)) / 2, "true": _probabilities}

# Features and a binary outcome, for fitting.
FEATURES, OUTCOME = reference.make_feature_data(N_ROWS, 3)
FEATURE_FRAME = pd.DataFrame(FEATURES, columns=list("abc")).assign(
    y=OUTCOME, sex=np.resize(["f", "m", "m"], N_ROWS)
)

# The binary predictions, with a column for each element of a sampling design.
_rng = np.random.default_rng(0)
SURVEY_FRAME = pd.DataFrame(
    {
        "y": Y,
        "old": OLD,
        "new": NEW,
        "weight": _rng.lognormal(size=N_ROWS),
        "person": _rng.choice(40, N_ROWS, p=np.arange(1, 41) / 820),
        "item": ROWS % 12,
        "stratum": np.digitize(NEW, [0.1, 0.2, 0.4, 0.6]),
        "psu": _rng.integers(3, size=N_ROWS),
        "sex": ROWS // 7 % 2,
        "k": ROWS % 5,
    }
)
