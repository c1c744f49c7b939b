"""Five folds of a logistic formula by scikit-learn or glum, in any environment that has the tool.

The tool only fits and predicts, from a model matrix that formulaic builds once.

    python -m benchmarks.formula_rivals TOOL TABLE.parquet FORMULA OUTCOME MATRIX_FORMAT
"""

import sys
import warnings
from functools import partial

import formulaic
import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold

from benchmarks.timing import measure_call


def get_model_factory(tool):
    if tool == "glum":
        from glum import GeneralizedLinearRegressor

        return partial(GeneralizedLinearRegressor, family="binomial", alpha=1e-10)
    return partial(LogisticRegression, alpha=0, solver="newton-cholesky")


def cross_validate(create_model, formula, table, outcome, matrix_format):
    X = formulaic.model_matrix(formula, table, output=matrix_format)[:, 1:]
    X = X.tocsr() if matrix_format == "sparse" else np.asarray(X)
    y = table[outcome].to_numpy()
    for train, test in StratifiedKFold(5, shuffle=True, random_state=0).split(X, y):
        model = create_model().fit(X[train], y[train])
        predict = getattr(model, "predict_proba", model.predict)
        predict(X[test])


def main(tool, table_path, formula, outcome, matrix_format):
    warnings.simplefilter("ignore")
    table = pd.read_parquet(table_path)
    call = partial(cross_validate, get_model_factory(tool), formula, table, outcome, matrix_format)
    print(measure_call(call).seconds)


if __name__ == "__main__":
    main(*sys.argv[1:])
