"""Which columns of a wrapped classifier's input the adapter monitors, and how."""

import copy
import decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from support.estimator_cases import sample_numeric_table

from pft3a_fast.estimator.layout_fitting import ColumnOptions, fit_source_layout
from pft3a_fast.sklearn import PFT3AClassifier
from pft3a_fast.tables import Notation, TableEncoder

MEASUREMENTS = list("abcdefg")
LOGISTIC = LogisticRegression(max_iter=999).fit(*sample_numeric_table(2000))


class RecordingModel:
    """Reads only the measurements, from a table of any type, and keeps its last input."""

    classes_ = LOGISTIC.classes_

    def predict_proba(self, X):
        self.last_input = X
        columns = {name: pd.to_numeric(pd.Series(X[name].to_list()), errors="coerce") for name in MEASUREMENTS}
        return LOGISTIC.predict_proba(pd.DataFrame(columns).astype(float).replace(-999, np.nan).fillna(0))


def fit_layout(X):
    return fit_source_layout(X, ColumnOptions([], [], [], Notation(), []))


def predict_verdict(estimator, X):
    estimator.predict(X)
    return estimator.adapter_.diagnostics()["shift"]


def convert_to_decimals(column):
    return column.map(lambda value: decimal.Decimal(f"{value:.2f}"))


def convert_to_polars(X, dtype):
    return pl.DataFrame(X.to_dict("list")).with_columns(pl.col("a").cast(dtype))


NUMERIC_STORAGES = {
    "nullable": lambda X: X.astype({"a": "Int32"}),
    "object": lambda X: X.astype({"a": object}),
    "decimal": lambda X: X.assign(a=convert_to_decimals(X["a"])),
    "arrow_decimal": lambda X: X.assign(a=convert_to_decimals(X["a"]).astype(pd.ArrowDtype(pa.decimal128(9, 2)))),
    "arrow_integer": lambda X: X.astype({"a": "int32[pyarrow]"}),
    "sparse": lambda X: X.astype({"a": pd.SparseDtype(float, 0)}),
    "polars_decimal": lambda X: convert_to_polars(X, pl.Decimal(9, 2)),
    "polars_unsigned": lambda X: convert_to_polars(X, pl.UInt16),
    "arrow_table": lambda X: convert_to_polars(X, pl.Decimal(9, 2)).to_arrow(),
}


@pytest.mark.parametrize("convert", NUMERIC_STORAGES.values(), ids=NUMERIC_STORAGES)
def test_adapter_repairs_any_numeric_storage(convert):
    source, labels = sample_numeric_table(1000, seed=1)
    estimator = PFT3AClassifier(model=RecordingModel()).fit(convert(source), labels)
    X, _ = sample_numeric_table(1024, seed=2)
    assert (estimator.predict(convert(X.assign(a=100 * X["a"]))) == LOGISTIC.predict(X)).mean() > 0.97
    assert estimator.adapter_.diagnostics()["repaired_columns"] == ["a"]


def test_layout_has_column_types_of_backbone():
    X, _ = sample_numeric_table(400)
    X = X.assign(
        a=convert_to_decimals(X["a"]),
        b=X["b"].map("{:.2f}".format),
        c=X["c"] > 0,
        d=pd.to_timedelta(X["d"].abs(), "D"),
        e=pd.Timestamp(2024, 1, 1) + pd.to_timedelta(X["e"], "D"),
        f=1.0,
        g=X["g"].round().astype("category"),
        order_id=range(400),
        email=[f"user{index}@example.com" for index in range(400)],
    )
    layout = fit_layout(X).layout
    encoder = TableEncoder().fit(X)
    numeric_names = [column.name for column in encoder.numeric_columns.values()]
    assert [column.name for column in layout.numeric_columns] == numeric_names == ["a", "b", "d"]
    assert [column.name for column in layout.categorical_columns] == ["c", "g"]
    assert encoder.names == ["a", "b", "c", "d", "g"]


def test_adapter_reports_text_numbers_without_rewriting_them():
    source, labels = sample_numeric_table(1000, seed=1)
    estimator = PFT3AClassifier(model=RecordingModel()).fit(source.astype({"a": str}), labels)
    X, _ = sample_numeric_table(1024, seed=2)
    X["a"] = (100 * X["a"]).astype(str)
    assert predict_verdict(estimator, X) != "none"
    assert estimator.adapter_.diagnostics()["moved_columns"][0] == "a"
    assert estimator.model.last_input.equals(X)


def test_predict_passes_invalid_cell_to_model():
    estimator = PFT3AClassifier(model=RecordingModel()).fit(*sample_numeric_table(1000, seed=1))
    X = sample_numeric_table(300, seed=2)[0].astype({"a": str})
    X.loc[0, "a"] = "unknown"
    assert predict_verdict(estimator, X) == "none"


def sample_orders(start):
    """Only the last three columns depend on `start`. The type of `odometer` does not show that it grows."""
    X, y = sample_numeric_table(2048, seed=1)
    indices = start * len(X) + np.arange(len(X))
    return X.assign(order_id=indices, created=pd.to_datetime(indices, unit="h"), odometer=1.5 * indices), y


def test_identifier_and_date_raise_no_alarm():
    source, labels = sample_orders(1)
    estimator = PFT3AClassifier(model=RecordingModel()).fit(source.drop(columns="odometer"), labels)
    assert predict_verdict(estimator, sample_orders(5)[0]) == "none"


@pytest.mark.parametrize(("ignore", "is_alarm_expected"), [([], True), (["odometer"], False), ("odometer", False)])
def test_ignore_excludes_column_from_monitoring(ignore, is_alarm_expected):
    estimator = PFT3AClassifier(model=RecordingModel(), ignore=ignore).fit(*sample_orders(1))
    assert (predict_verdict(estimator, sample_orders(5)[0]) != "none") == is_alarm_expected
    assert "odometer" in estimator.model.last_input


def test_ignore_takes_array_index():
    source, labels = sample_numeric_table(1000, seed=1)
    model = LogisticRegression(max_iter=999).fit(source.to_numpy(), labels)
    estimator = PFT3AClassifier(model=model, ignore=[6]).fit(source.to_numpy(), labels)
    X = sample_numeric_table(1024, seed=2)[0].to_numpy() * [1, 1, 1, 1, 1, 1, 100]
    estimator.predict(X)
    diagnostics = estimator.adapter_.diagnostics()
    assert "6" not in diagnostics["moved_columns"] + diagnostics["repaired_columns"]


def test_ignore_accepts_column_that_model_does_not_take():
    estimator = PFT3AClassifier(model=LOGISTIC, ignore=["odometer"]).fit(*sample_orders(1))
    assert predict_verdict(estimator, sample_orders(5)[0]) == "none"


def test_fit_rejects_unknown_ignored_column():
    with pytest.raises(ValueError, match="no column 'odometre'"):
        PFT3AClassifier(model=LOGISTIC, ignore=["odometre"]).fit(*sample_orders(1))


@pytest.mark.parametrize("selection", [MEASUREMENTS, list(range(7)), slice("a", "g"), lambda X: MEASUREMENTS])
def test_column_that_pipeline_drops_raises_no_alarm(selection):
    selector = make_column_transformer(("passthrough", selection))
    model = make_pipeline(selector, LogisticRegression(max_iter=999)).fit(*sample_orders(0))
    assert predict_verdict(PFT3AClassifier(model=model).fit(*sample_orders(1)), sample_orders(5)[0]) == "none"


@pytest.mark.parametrize(
    "convert", [lambda X: X, pd.DataFrame.to_numpy, scipy.sparse.csr_array], ids=["frame", "array", "sparse"]
)
def test_layout_reads_missing_marker_as_nan(convert):
    X, _ = sample_numeric_table(100)
    X.loc[:9, "b"] = -999
    features = fit_source_layout(
        convert(X),
        ColumnOptions([], [], [], Notation(missing=[-999]), []),
    ).features
    assert_array_equal(np.isnan(features), X == -999)


def test_model_receives_missing_marker_unchanged():
    def sample_marked_rows(seed):
        X, y = sample_numeric_table(1024, seed=seed)
        return X.assign(b=X["b"].mask(X.index % 5 == 0, -999)), y

    estimator = PFT3AClassifier(model=RecordingModel(), missing=[-999]).fit(*sample_marked_rows(1))
    X, _ = sample_marked_rows(2)
    estimator.predict(X.assign(b=X["b"].where(X["b"] == -999, 1000 * X["b"])))
    assert estimator.adapter_.diagnostics()["repaired_columns"] == ["b"]
    assert_array_equal(estimator.model.last_input["b"] == -999, X["b"] == -999)


def sample_stores(row_count, seed, level_count=300, format_level="S{}".format):
    X, y = sample_numeric_table(row_count, seed=seed)
    return X.assign(
        store=list(map(format_level, np.random.default_rng(seed + 100).integers(0, level_count, row_count)))
    ), y


@pytest.mark.parametrize("level_count", [5, 100, 300])
def test_many_levels_raise_no_alarm(level_count):
    estimator = PFT3AClassifier(model=RecordingModel()).fit(*sample_stores(3000, 1, level_count))
    assert predict_verdict(estimator, sample_stores(8192, 2, level_count)[0]) == "none"


def test_common_level_indicators_are_unbiased():
    _, features, measured_indices = fit_layout(sample_stores(3000, 1, 100)[0])
    features = features[measured_indices]
    indicators = slice(len(MEASUREMENTS), -2)
    assert features[:, indicators].shape[1] == 16
    assert features[:, indicators].sum(1).mean() == pytest.approx(16 / 100, abs=0.015)


def test_unseen_level_indicator_is_unbiased():
    def sample_long_tail(row_count, seed):
        return pd.DataFrame({"store": np.random.default_rng(seed).zipf(1.3, row_count)}).map("S{}".format)

    layout, features, _ = fit_layout(sample_long_tail(3000, 1))
    expected = layout.read_features(sample_long_tail(20_000, 2))[:, -1].mean()
    assert expected > 0.1
    assert features[:, -1].mean() == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize("level_count", [5, 300])
@pytest.mark.parametrize("format_level", ["store-{}".format, "s{}".format], ids=["renamed", "lower_case"])
def test_unseen_levels_raise_alarm(level_count, format_level):
    encoder = make_column_transformer((OneHotEncoder(handle_unknown="ignore"), ["store"]), remainder="passthrough")
    model = make_pipeline(encoder, LogisticRegression(max_iter=999)).fit(*sample_stores(2000, 0, level_count))
    estimator = PFT3AClassifier(model=model).fit(*sample_stores(3000, 1, level_count))
    assert predict_verdict(estimator, sample_stores(2048, 2, level_count, format_level)[0]) in (
        "other",
        "broken columns",
    )
    assert estimator.adapter_.diagnostics()["moved_columns"] == ["store"]


def test_layout_does_not_depend_on_row_order():
    X, _ = sample_stores(3000, 1, 100)
    assert fit_layout(X).layout == fit_layout(X.sample(frac=1, random_state=0)).layout


def test_sparse_columns_are_selected_and_measured_on_different_rows():
    def sample_matrix(seed):
        return scipy.sparse.random_array((2000, 2000), density=0.01, rng=seed, format="csr").ceil()

    layout, features, measured_indices = fit_layout(sample_matrix(0))
    assert features[measured_indices].mean() == pytest.approx(layout.read_features(sample_matrix(1)).mean(), rel=0.05)


def test_diagnostics_reports_rates_by_input_column():
    estimator = PFT3AClassifier(model=RecordingModel()).fit(*sample_stores(6000, 1))
    X, _ = sample_stores(2000, 2)
    X.loc[X.index % 10 == 0, "store"] = None
    X.loc[X.index % 4 == 1, "store"] = "new"
    X.loc[X.index % 5 == 0, "b"] = np.nan
    estimator.predict(X)
    columns = estimator.adapter_.diagnostics()["columns"]
    assert list(columns) == list(X.columns)
    assert columns["b"]["missing_rate"] == pytest.approx(0.2)
    assert columns["store"]["missing_rate"] == pytest.approx(0.1)
    assert columns["store"]["unseen_level_rate"] == pytest.approx(0.25)
    assert columns["store"]["drift_score"] > 1 > columns["a"]["drift_score"]
    assert columns["store"].keys() - columns["a"].keys() == {"unseen_level_rate"}


def test_unseen_level_rate_survives_pickle_and_clears_on_reset():
    estimator = PFT3AClassifier(model=RecordingModel()).fit(*sample_stores(1000, 1, 5))
    estimator.predict(sample_stores(512, 2, 5, "new{}".format)[0])
    restored = copy.deepcopy(estimator)
    assert restored.adapter_.get_metrics()["pft3a_max_unseen_level_rate"] == 1
    restored.adapter_.reset()
    assert restored.adapter_.get_metrics()["pft3a_max_unseen_level_rate"] == 0


def test_repair_keeps_exact_values_of_healthy_cells():
    estimator = PFT3AClassifier(model=RecordingModel()).fit(*sample_numeric_table(2000, seed=1))
    X, _ = sample_numeric_table(1024, seed=2)
    is_broken = X.index % 3 == 0
    estimator.predict(X.assign(b=X["b"].mask(is_broken, -999)))
    received = estimator.model.last_input
    assert received["b"][is_broken].abs().max() < 1
    assert received[~is_broken].equals(X[~is_broken])


def test_predict_runs_model_on_imputed_rows():
    estimator = PFT3AClassifier(model=LOGISTIC).fit(*sample_numeric_table(2000, seed=1))
    X, _ = sample_numeric_table(3000, seed=2)
    assert (estimator.predict(X.assign(g=X["g"].mask(X.index > 2000))) == LOGISTIC.predict(X)).mean() > 0.98


@pytest.mark.parametrize(
    "parameters", [{"model": LOGISTIC, "ignore": ["a"]}, {"epochs": 1}], ids=["wrapped", "backbone"]
)
@pytest.mark.parametrize("column", ["c", 2])
def test_realign_takes_input_column(parameters, column):
    source, labels = sample_numeric_table(2000, seed=1)
    source = source if "model" in parameters else source[list("gfcdeba")]
    estimator = PFT3AClassifier(**parameters, adapter_options={"realign": [column]}).fit(source, labels)
    X, _ = sample_numeric_table(2048, seed=2)
    estimator.predict(X.assign(c=X["c"] + 1.5))
    assert estimator.adapter_.diagnostics()["repaired_columns"] == ["c"]


def test_fit_accepts_list_column_beside_many_levels():
    X, y = sample_stores(1000, 1, 40)
    estimator = PFT3AClassifier(model=RecordingModel()).fit(X.assign(tags=[["new", "sale"]] * len(X)), y)
    assert list(estimator.adapter_.diagnostics()["columns"]) == list(X.columns)


def test_repair_plan_takes_effect_within_call():
    estimator = PFT3AClassifier(model=LOGISTIC).fit(*sample_numeric_table(2000, seed=1))
    X, _ = sample_numeric_table(3072, seed=2)
    is_equal = estimator.predict(X.assign(a=X["a"].where(X.index < 1024, 100 * X["a"]))) == LOGISTIC.predict(X)
    assert is_equal[:1024].all()
    assert is_equal[2048:].mean() > 0.97
