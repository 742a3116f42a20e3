"""Wrap boosted trees, or any other model with `predict_proba`, and serve a label shift and a broken column."""

from importlib import resources

import pandas as pd
from sklearn.ensemble import HistGradientBoostingClassifier

from pft3a_fast.sklearn import PFT3AClassifier

table = pd.read_csv(str(resources.files("pft3a_fast") / "data" / "adult.csv.gz")).sample(frac=1, random_state=0)
X = table.astype(dict.fromkeys(table.select_dtypes(exclude="number"), "category")).reset_index(drop=True)
y = X.pop("income")

trees = HistGradientBoostingClassifier(max_iter=50, random_state=0).fit(X[:20_000], y[:20_000])
classifier = PFT3AClassifier(model=trees).fit(X[20_000:25_000], y[20_000:25_000])  # measures the source; trains nothing

target = X[25_000:]
streams = {
    "label shift": target[(y[target.index] == ">50K") | (target.index % 8 == 0)],
    "broken column": target[:8000].assign(age=lambda rows: 12 * rows["age"]),  # months instead of years
}
for name, rows in streams.items():
    print(f"{name}, unadapted: {trees.score(rows, y[rows.index]):.3f}")
    print(f"{name}, adapted: {classifier.reset().score(rows, y[rows.index]):.3f}")
    print(" ", classifier.adapter_.diagnostics()["explanation"])
