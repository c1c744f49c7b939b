"""The manual's first analysis: do a penguin's bill measurements help to predict its sex?"""

from pathlib import Path

import pandas as pd

from imvpy import cross_compare
from imvpy.utils import save_figure

penguins = pd.read_csv(Path(__file__).parent / "data" / "penguins.csv")
models = {"mass": "body_mass_g", "+ bill": "body_mass_g + bill_length_mm + bill_depth_mm"}
result = cross_compare(models, penguins, "sex", baseline="previous", missing="drop")
print(result)
figure, _ = result.plot()
print("Wrote", save_figure(figure, "output/penguins")["png"])
