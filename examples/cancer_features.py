"""Sampled Shapley values for all 30 features of the Wisconsin breast cancer data."""

from sklearn.datasets import load_breast_cancer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from imvpy import attribute
from imvpy.utils import save_figure

X, y = load_breast_cancer(return_X_y=True, as_frame=True)
model = make_pipeline(StandardScaler(), LogisticRegression())
result = attribute(model, X, y, budget=1024)
print(result)
figure, _ = result.plot()
print("Wrote", save_figure(figure, "output/cancer_features")["png"])
