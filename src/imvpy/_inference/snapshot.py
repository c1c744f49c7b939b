"""The rows that `compare` keeps for metrics and calibration, isolated from the caller's arrays."""

import hashlib
from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace

import numpy as np

from imvpy._core.grouped_sums import map_threads
from imvpy._core.probability_sources import ProbabilitySource, SeedProbabilities, list_seeds
from imvpy._inference.statistics import ScoredSample
from imvpy._types import Array
from imvpy._validation.errors import InputError
from imvpy._validation.probabilities import Probabilities

# Larger predictions are referenced under a checksum. docs/metrics.md states this limit.
MAX_COPIED_BYTES = 64 * 2**20
_BLOCK_WORDS = 512
_CHUNK_ENTRIES = 1 << 20
# Odd multipliers are invertible modulo 2**64, so a change to one word always changes its block's sum.
_MULTIPLIERS = np.frombuffer(hashlib.shake_128().digest(8 * _BLOCK_WORDS), "<u8") | np.uint64(1)


@dataclass(frozen=True)
class Snapshot:
    """A scored sample without its reference model. It pickles with its rows."""

    sample: ScoredSample
    # Of each array of predictions, if those are still the caller's. Empty if they were copied.
    checksums: tuple[bytes, ...]

    @classmethod
    def from_sample(cls, sample: ScoredSample) -> Snapshot:
        data = sample.data
        models = data.models[: len(sample.plan.model_names)]
        arrays = _list_arrays(models)
        checksums: tuple[bytes, ...] = ()
        if sum(array.nbytes for array in arrays) > MAX_COPIED_BYTES:
            checksums = tuple(map_threads(_compute_checksum, arrays))
        else:
            models = list(map(_copy_model, models))
        weights, metadata = deepcopy((data.weights, sample.metadata))
        codes = data.codes[slice(None)].copy()
        data = replace(data, codes=codes, models=models, weights=weights)
        return cls(sample._replace(data=data, metadata=metadata), checksums)

    def get_sample(self) -> ScoredSample:
        """Return the sample, or raise InputError if the caller has modified its predictions."""
        arrays = _list_arrays(self.sample.data.models)
        if self.checksums and self.checksums != tuple(map_threads(_compute_checksum, arrays)):
            raise InputError(
                "predictions",
                "they were modified after compare(), which does not copy predictions larger than "
                f"{MAX_COPIED_BYTES // 2**20} MiB. For metrics, calibration or a report, call "
                "compare() again, and pass a copy of any array that you will modify.",
            )
        return self.sample


def _copy_model(model: ProbabilitySource) -> ProbabilitySource:
    seeds = [
        replace(seed, values=seed.values.copy("K")) if seed.constant is None else seed
        for seed in _iter_seeds([model])
    ]
    return seeds[0] if len(seeds) == 1 else SeedProbabilities(seeds)


def _iter_seeds(models: Sequence[ProbabilitySource]) -> Iterator[Probabilities]:
    for model in models:
        for seed in list_seeds(model):
            assert isinstance(seed, Probabilities)
            yield seed


def _list_arrays(models: Sequence[ProbabilitySource]) -> list[Array]:
    return [seed.values for seed in _iter_seeds(models) if seed.constant is None]


def _compute_checksum(values: Array) -> bytes:
    """Hash a position-weighted sum of each block of words, which is faster than hashing them all.

    Pickling keeps the order of a Fortran-contiguous array, and gives any other array C order.
    """
    if values.flags.f_contiguous:
        values = values.T
    digest = hashlib.blake2b()
    chunk_rows = max(1, _CHUNK_ENTRIES * len(values) // values.size)
    for start in range(0, len(values), chunk_rows):
        chunk = np.ascontiguousarray(values[start : start + chunk_rows]).ravel().view(np.uint8)
        stop = len(chunk) - len(chunk) % _MULTIPLIERS.nbytes
        blocks = chunk[:stop].view("<u8").reshape(-1, _BLOCK_WORDS)
        digest.update(np.einsum("bw,w->b", blocks, _MULTIPLIERS).tobytes())
        digest.update(chunk[stop:].tobytes())
    return digest.digest()
