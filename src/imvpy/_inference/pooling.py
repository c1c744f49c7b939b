"""Variance estimators that pool replicates of one sample: imputed copies, or training seeds."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from imvpy._inference.units import Units
from imvpy._inference.variance import (
    CovarianceEstimate,
    Influence,
    VarianceEstimator,
    combine_degrees_of_freedom,
    project_covariance,
    sum_unit_products,
)
from imvpy._types import Array


@dataclass(frozen=True)
class AverageOverCopies:
    """The within-imputation variance of dependent rows: the mean of each copy's."""

    copies: list[VarianceEstimator]

    def estimate_covariance(self, influence: Influence) -> CovarianceEstimate:
        estimates = [copy.estimate_covariance(influence) for copy in self.copies]
        return CovarianceEstimate(*(np.mean(same, axis=0) for same in zip(*estimates, strict=True)))


@dataclass(frozen=True)
class PooledReplicates(ABC):
    """Adds the variance between replicates of one sample to the variance `within` them."""

    within: VarianceEstimator
    replicates: Units

    @property
    def n_replicates(self) -> int:
        return len(self.replicates) // self.replicates.n_subgroups

    @property
    @abstractmethod
    def between_factor(self) -> float:
        """The multiple of the replicates' sample covariance that is added."""

    @abstractmethod
    def _adjust_degrees(self, within: CovarianceEstimate, share: Array) -> CovarianceEstimate:
        """Return `within` adjusted for the `share` of the variance that is between replicates."""

    def get_totals_scale(self) -> float:
        """Return the factor on the replicates' totals whose sum of squares is the added variance."""
        return self.n_replicates * math.sqrt(self.between_factor / (self.n_replicates - 1))

    def estimate_covariance(self, influence: Influence) -> CovarianceEstimate:
        within = self.within.estimate_covariance(influence)
        totals = influence.sum_by_unit(self.replicates).totals * self.get_totals_scale()
        between = sum_unit_products(self.replicates, totals)
        covariance = within.covariance + between
        share = project_covariance(between, influence.direction)
        share = np.nan_to_num(share / project_covariance(covariance, influence.direction))
        return self._adjust_degrees(within, share.clip(0, 1))._replace(covariance=covariance)


class RubinsRules(PooledReplicates):
    """Multiple imputation, with the degrees of freedom of Barnard and Rubin (1999)."""

    @property
    def between_factor(self) -> float:
        return 1 + 1 / self.n_replicates

    def _adjust_degrees(self, within: CovarianceEstimate, share: Array) -> CovarianceEstimate:
        complete = within.degrees_of_freedom
        observed = complete * (1 - share) * (complete + 1) / (complete + 3)
        degrees_of_freedom = 1 / (share**2 / (self.n_replicates - 1) + 1 / observed)
        return within._replace(
            degrees_of_freedom=degrees_of_freedom,
            missing_information=share + (1 - share) * 2 / (degrees_of_freedom + 3),
        )


class SeedVariance(PooledReplicates):
    """The mean over training seeds, which are independent of the rows."""

    @property
    def between_factor(self) -> float:
        return 1 / self.n_replicates

    def _adjust_degrees(self, within: CovarianceEstimate, share: Array) -> CovarianceEstimate:
        degrees_of_freedom = combine_degrees_of_freedom(
            within.degrees_of_freedom, self.n_replicates - 1, 1 - share
        )
        return within._replace(degrees_of_freedom=degrees_of_freedom)
