"""Fit on one population's DataFrame and predict shifted ones, inside a scikit-learn Pipeline."""

from importlib import resources

import pandas as pd
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from pft3a_fast.sklearn import PFT3AClassifier

X = pd.read_csv(str(resources.files("pft3a_fast") / "data" / "adult.csv.gz"))
y = X.pop("income")
is_graduate = X["education-num"] >= 13
is_held_out = X.index % 3 == 0

pipeline = make_pipeline(
    FunctionTransformer(lambda frame: frame.drop(columns="education-num")),
    PFT3AClassifier(epochs=3),  # encodes text columns and missing cells
)
pipeline.fit(X[~is_graduate & ~is_held_out], y[~is_graduate & ~is_held_out])

stream_masks = {
    "label shift": ~is_graduate & is_held_out & ((y == ">50K") | (X.index % 8 == 0)),
    "graduates": is_graduate,
}
for name, mask in stream_masks.items():
    for mode, adapt in [("unadapted", False), ("adapted", True)]:
        pipeline[-1].set_params(adapt=adapt).reset()
        print(f"{name}, {mode}: {pipeline.score(X[mask], y[mask]):.3f}")
