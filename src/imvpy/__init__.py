"""The InterModel Vigorish (IMV): how much better one probabilistic classifier predicts.

Public names load on first use, so importing the package costs almost nothing.
"""

lazy import imvpy.utils as utils
lazy from imvpy._api.ablation import AblationIMV
lazy from imvpy._api.accumulator import Accumulator
lazy from imvpy._api.at_horizon import at_horizon
lazy from imvpy._api.attribute import attribute
lazy from imvpy._api.binary import BinaryIMV
lazy from imvpy._api.combine import combine
lazy from imvpy._api.compare import compare
lazy from imvpy._api.compare_items import compare_items
lazy from imvpy._api.cross_compare import cross_compare
lazy from imvpy._api.metric import get_w, imv_from_likelihoods, information_deficit, ll, vanilla_imv
lazy from imvpy._api.multiclass import MulticlassIMV
lazy from imvpy._api.scorer import imv_scorer
lazy from imvpy._core.entropy import BelowChanceLikelihoodWarning
lazy from imvpy._model_selection.cross_validation import FitError
lazy from imvpy._models.irt.item_response import ItemResponse
lazy from imvpy._results.attribution import Attribution
lazy from imvpy._results.combination import Combination
lazy from imvpy._results.comparison import Comparison
lazy from imvpy._validation.errors import InputError

__version__ = "0.3.0"

__all__ = [
    "AblationIMV",
    "Accumulator",
    "Attribution",
    "BelowChanceLikelihoodWarning",
    "BinaryIMV",
    "Combination",
    "Comparison",
    "FitError",
    "InputError",
    "ItemResponse",
    "MulticlassIMV",
    "at_horizon",
    "attribute",
    "combine",
    "compare",
    "compare_items",
    "cross_compare",
    "get_w",
    "imv_from_likelihoods",
    "imv_scorer",
    "information_deficit",
    "ll",
    "utils",
    "vanilla_imv",
]
