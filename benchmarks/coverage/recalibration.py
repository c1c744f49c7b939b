"""The IMV of a logistic recalibration over a fixed model.

The estimand is that of the population's best recalibration, which is 0 for a calibrated model.
"""

from functools import cache
from itertools import product

import numpy as np
from scipy.special import expit, ndtr

import imvpy
from benchmarks.coverage.population import compute_population_imv
from benchmarks.coverage.simulation import Case

# The intercept and the slope that map the true logit to the model's.
DISTORTIONS = {
    "calibrated": (0.0, 1.0),
    "overconfident": (0.0, 1.6),
    "underconfident": (0.0, 0.6),
    "shifted": (0.6, 1.0),
}
# By design: the number of rows, and the mean of the true logit.
SAMPLES = {
    "independent": [(220, -0.9), (1200, -2.4)],
    "weights": [(500, -1.2)],
    "groups": [(450, -1.2)],
}
LOGIT_SD = 1.2
GROUP_SIZE = 15
# The standard deviation of a latent effect that a group's outcomes share.
GROUP_SD = 0.4


def distort_logits(distortion, logits):
    intercept, slope = DISTORTIONS[distortion]
    return expit(intercept + slope * logits)


@cache
def compute_recalibration_imv(distortion, mean):
    nodes, masses = np.polynomial.hermite_e.hermegauss(80)
    logits = mean + LOGIT_SD * nodes
    true = expit(logits)
    model = distort_logits(distortion, logits)
    return compute_population_imv(masses * true, masses * (1 - true), model, true)


def run_recalibration_trial(rng, design, distortion, n_rows, mean):
    logits = mean + LOGIT_SD * rng.normal(size=n_rows)
    latent = rng.normal(size=n_rows)
    arguments = {}
    if design == "weights":
        arguments["sample_weight"] = rng.lognormal(0, 0.7, n_rows)
    if design == "groups":
        groups = arguments["groups"] = np.arange(n_rows) // GROUP_SIZE
        latent = np.sqrt(1 - GROUP_SD**2) * latent + GROUP_SD * rng.normal(size=n_rows)[groups]
    # A Gaussian copula keeps each row's marginal probability.
    y = ndtr(latent) < expit(logits)
    metrics = imvpy.compare(y, {"model": distort_logits(distortion, logits)}, **arguments).metrics()
    table = metrics.rename(columns=lambda name: name.removeprefix("recalibration_"))
    return table, [compute_recalibration_imv(distortion, mean)]


def generate_cases():
    for design, samples in SAMPLES.items():
        for distortion, sample in product(DISTORTIONS, samples):
            yield Case("Recalibration", run_recalibration_trial, (design, distortion, *sample))
