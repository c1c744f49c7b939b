"""A fitted mixed model's probabilities, for known groups and for new ones."""

from collections.abc import Sequence

import numpy as np
from scipy.special import expit, roots_hermitenorm

from imvpy._models.mixed.fitting import TermEstimates
from imvpy._models.mixed.structure import RandomDesign
from imvpy._types import Array

_N_QUADRATURE_NODES = 61
_QUADRATURE_NODES, _QUADRATURE_WEIGHTS = roots_hermitenorm(_N_QUADRATURE_NODES)


def predict_probabilities(
    fixed_logits: Array, designs: Sequence[RandomDesign], terms: Sequence[TermEstimates]
) -> Array:
    """Add the random effects to the (n_rows,) `fixed_logits`, and return probabilities.

    A training group gets its conditional mode. The effects of a group index of -1 are integrated out.
    """
    logits = fixed_logits.copy()
    unseen_variance = np.zeros(len(logits))
    for design, term in zip(designs, terms, strict=True):
        is_known = design.group_index >= 0
        logits += is_known * np.vecdot(design.columns, term.modes[design.group_index])
        loadings = design.columns @ term.cholesky_factor
        unseen_variance += ~is_known * np.vecdot(loadings, loadings)

    probabilities: Array = expit(logits)
    is_unseen = unseen_variance > 0
    if is_unseen.any():
        probabilities[is_unseen] = _compute_logit_normal_mean(
            logits[is_unseen], np.sqrt(unseen_variance[is_unseen])
        )
    return probabilities


def _compute_logit_normal_mean(mean: Array, std: Array) -> Array:
    """Return E[expit(Z)] for normal Z, elementwise, by Gauss-Hermite quadrature."""
    weights = _QUADRATURE_WEIGHTS / _QUADRATURE_WEIGHTS.sum()
    expectation = np.zeros(len(mean))
    for node, weight in zip(_QUADRATURE_NODES, weights, strict=True):
        expectation += weight * expit(mean + node * std)
    return expectation
