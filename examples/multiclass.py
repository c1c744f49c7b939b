"""One-vs-rest and pairwise IMVs for the iris flowers and for ten handwritten digits."""

import pandas as pd
from sklearn.datasets import load_digits, load_iris
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from imvpy import MulticlassIMV
from imvpy.utils import plot_imv_heatmap, plot_ova_boxplot, save_figure

model = make_pipeline(StandardScaler(), LogisticRegression(max_iter=2000))

for name, load_dataset in {"iris": load_iris, "digits": load_digits}.items():
    dataset = load_dataset(as_frame=True)
    data = dataset.data.assign(label=dataset.target_names[dataset.target])
    evaluator = MulticlassIMV(data, "label", model, n_splits=5, random_state=42, stratified=True)
    fold_scores, mean_scores = evaluator.k_fold_one_vs_all()
    _, matrix = evaluator.k_fold_imv_matrix()

    print(f"\n{name}: one class against the rest")
    print(pd.Series(mean_scores, matrix.index).round(4).to_string())
    print(f"\n{name}: each pair of classes")
    print(matrix.round(4).to_string())

    boxplot, _ = plot_ova_boxplot(
        fold_scores, labels=matrix.index, title=f"One-vs-rest IMV, {name}"
    )
    heatmap, _ = plot_imv_heatmap(matrix, title=f"Pairwise IMV, {name}")
    print("Wrote", save_figure(boxplot, f"output/{name}_one_vs_rest")["png"])
    print("Wrote", save_figure(heatmap, f"output/{name}_pairwise")["png"])
