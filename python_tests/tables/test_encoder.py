import json
import pickle
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.compose import make_column_transformer
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from pft3a_fast.tables import TableEncoder


def find_active_features(training, cells):
    """Return the name of the feature that each cell sets, for a categorical column fitted on `training`."""
    encoder = TableEncoder(categorical=["c"]).fit(pd.DataFrame({"c": training * 3}))
    names = encoder.get_feature_names_out()
    return ["".join(names[row == 1]) for row in encoder.transform(pd.DataFrame({"c": cells}))]


def test_encoder_matches_scikit_learn(adult):
    source, target = (table[["age", "capital-gain", "occupation", "sex"]] for table in adult)
    steps = (StandardScaler(), [0, 1]), (OneHotEncoder(min_frequency=10, handle_unknown="infrequent_if_exist"), [2, 3])
    expected = make_column_transformer(*steps, sparse_threshold=0).fit(source).transform(target)
    features = TableEncoder().fit(source).transform(target)
    assert features.dtype == np.float32
    assert_allclose(features, expected, rtol=1e-6)


def test_encoder_round_trips_through_json(adult):
    encoder = TableEncoder().fit(adult[0])
    restored = TableEncoder.from_dict(json.loads(json.dumps(encoder.to_dict(), allow_nan=False)))
    assert_array_equal(restored.transform(adult[1]), encoder.transform(adult[1]))


@pytest.mark.parametrize("is_fitted", [False, True])
def test_encoder_round_trips_through_pickle(is_fitted):
    frame = pd.DataFrame({"x": ["1,5", "2,5", "-9"], "id": [1, 2, 3]})
    encoder = TableEncoder(ignore=["id"], decimal=",", missing=[-9])
    restored = pickle.loads(pickle.dumps(encoder.fit(frame) if is_fitted else encoder))
    features = restored.transform(frame) if is_fitted else restored.fit_transform(frame)
    assert_array_equal(features, [[-1, 0], [1, 0], [0, 1]])


def test_encoder_matches_columns_by_name(adult):
    encoder = TableEncoder().fit(adult[0])
    changed = adult[1].iloc[:, ::-1].assign(extra="x").rename(columns={"age": " AGE "})
    assert_array_equal(encoder.transform(changed), encoder.transform(adult[1]))


def test_encoder_names_missing_or_duplicate_column(adult):
    encoder = TableEncoder().fit(adult[0])
    with pytest.raises(ValueError, match="no column 'race', 'sex'"):
        encoder.transform(adult[1].drop(columns=["sex", "race"]))
    with pytest.raises(ValueError, match="Is 'ocupation' meant"):
        encoder.transform(adult[1].rename(columns={"occupation": "ocupation"}))
    with pytest.raises(ValueError, match="2 columns named 'age'"):
        encoder.transform(pd.concat([adult[1], adult[1]["age"]], axis=1))


def test_encoder_distinguishes_names_that_differ_in_case():
    frame = pd.DataFrame({"t": [1.0, 2.0], "T": [5.0, 3.0]})
    with pytest.raises(ValueError, match="no column 'T'"):
        TableEncoder().fit(frame).transform(frame[["t"]])


ONE_TWO_MISSING = {
    "float64": pd.Series([1.0, 2.0, np.nan]),
    "float32": pd.Series([1, 2, None], dtype="float32"),
    "Int64": pd.Series([1, 2, None], dtype="Int64"),
    "Float64": pd.Series([1, 2, None], dtype="Float64"),
    "arrow": pd.Series([1, 2, None], dtype="int32[pyarrow]"),
    "string": pd.Series(["1", "2.0", None], dtype="string"),
    "padded": pd.Series([" 1", "2 ", " "], dtype="string[pyarrow]"),
    "words": pd.Series(["1", "2", "NA"], dtype="string[pyarrow]"),
    "mixed": pd.Series([1, "2.00", pd.NA], dtype=object),
    "decimal": pd.Series([Decimal("1.0"), Decimal(2), None]),
    "category": pd.Series(pd.Categorical([1, 2, None], categories=[9, 2, 1])),
}


@pytest.mark.parametrize("storage", ONE_TWO_MISSING)
@pytest.mark.parametrize("option", ["numeric", "categorical"])
def test_encoder_is_independent_of_dtype(storage, option):
    plain = pd.DataFrame({"c": [1.0, 2.0, np.nan] * 3})
    encoder = TableEncoder(**{option: ["c"]}).fit(plain)
    assert_array_equal(encoder.transform(ONE_TWO_MISSING[storage].to_frame("c")), encoder.transform(plain[:3]))


@pytest.mark.parametrize("cells", [[True, False], ["TRUE", "false"], [1, 0], pd.array([True, False], dtype="boolean")])
def test_encoder_matches_booleans_in_any_format(cells):
    assert find_active_features([True, False], cells) == ["c=True", "c=False"]


def test_encoder_ignores_leading_zeros_unless_ambiguous():
    assert find_active_features(["007", "010"], [7, 10.0]) == ["c=007", "c=010"]
    assert find_active_features(["007", "07"], ["007", "07", 7]) == ["c=007", "c=07", ""]


def test_encoder_distinguishes_long_integer_levels():
    first = 2**60
    second = first + 1
    assert find_active_features([first, second], [str(second), str(first)]) == [f"c={second}", f"c={first}"]


def test_encoder_keeps_missing_words_as_levels():
    assert find_active_features(["NA", "None", None], ["NA", "None", "", "null"]) == ["c=NA", "c=None", "c=", "c="]
    assert find_active_features(["None", "Some"], [np.nan]) == ["c=None"]  # as pandas.read_csv leaves it


def test_encoder_treats_unseen_levels_as_rare():
    assert find_active_features(["a", "b"], ["new", "B"]) == ["", "c=b"]
    encoder = TableEncoder().fit(pd.DataFrame({"c": ["a"] * 5 + ["b"] * 5 + ["once"]}))
    assert_array_equal(encoder.transform(pd.DataFrame({"c": ["new", "once"]})), [[0, 0, 1], [0, 0, 1]])


def test_encoder_keeps_extreme_numbers_finite():
    encoder = TableEncoder().fit(pd.DataFrame({"x": [0.0, 2.0, np.inf]}))
    features = encoder.transform(pd.DataFrame({"x": [2.0, -np.inf, 1e300]}))
    assert_array_equal(features, [[1, 0], [0, 1], [np.float32(1e12), 0]])


def test_encoder_reduces_single_value_column_to_missing_indicator():
    encoder = TableEncoder().fit(pd.DataFrame({"x": [1.0, np.nan]}))
    assert_array_equal(encoder.transform(pd.DataFrame({"x": [1.0, 500.0, np.nan]})), [[0, 0], [0, 0], [0, 1]])


def test_encoder_leaves_out_unusable_types():
    rng = np.random.default_rng(0)
    n = 600
    days = pd.Series(pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(0, 20, n), "D"))
    left_out = {
        "identifier": {
            "row": rng.permutation(n),
            "customerId": rng.integers(0, 10**9, n),
            "email": [f"user{i}@example.org" for i in range(n)],
        },
        "date or time": {
            "day": days,
            "iso": days.astype(str),
            "typed": days.dt.strftime("%d/%m/%Y"),
            "d": days.dt.date,
            "yyyymmdd": days.dt.strftime("%Y%m%d").astype(int),
            "start_date": 45_000 + rng.integers(0, 20, n),
            "createdAt": 1_700_000_000 + rng.integers(0, 10**6, n),
            "stamp": days.dt.strftime("%Y%m%d%H%M%S"),
        },
        "nested": {"vector": list(rng.random((n, 2))), "record": [{"a": 1}] * n},
        "constant": {"one": 1, "word": "x", "empty": None},
    }
    kept = {"price": rng.integers(0, 10**9, n), "store_id": rng.integers(0, 9, n), "paid": rng.random(n)}
    encoder = TableEncoder().fit(pd.DataFrame(kept | {k: v for group in left_out.values() for k, v in group.items()}))
    assert encoder.left_out_ == {name: reason for reason, group in left_out.items() for name in group}
    assert encoder.transform(pd.DataFrame(kept)).shape == (n, 3)
    assert TableEncoder(numeric=["row"]).fit(pd.DataFrame({"row": range(n)})).names == ["row"]


def test_encoder_caps_level_count():
    levels = [f"z{i}" for i in range(300)] * 10 + ["common"] * 50
    names = TableEncoder(max_levels=20).fit(pd.DataFrame({"c": levels})).get_feature_names_out()
    assert len(names) == 21
    assert "c=common" in names


@pytest.mark.parametrize("invalid_text", ["1,234", "12%", "5 kg", "<5", "unknown"])
def test_encoder_names_invalid_numeric_cell(invalid_text):
    frame = pd.DataFrame({"x": [*map(str, range(30)), invalid_text] * 2})
    for encode_frame in (TableEncoder().fit, TableEncoder().fit(frame[:30]).transform):
        with pytest.raises(ValueError, match="column 'x'") as error:
            encode_frame(frame)
        assert f"row 30 holds {invalid_text!r}" in str(error.value)
    assert len(TableEncoder(categorical=["x"]).fit(frame).get_feature_names_out()) == 31


@pytest.mark.parametrize(
    "cells",
    [
        ["-3.4", "1.1", "1.4"] * 30 + ["########"],
        ["1", "2", "3"] * 30 + ["unknown"],
        ["1.5", "2.5"] * 30 + ["TRUE"],
        ["0,5", "1,5", "2"] * 30,
        [f"{i / 7:.2f}" for i in range(300)] + list("abcdefghij"),
    ],
)
def test_encoder_rejects_numbers_with_stray_words(cells):
    frame = pd.DataFrame({"x": cells})
    with pytest.raises(ValueError, match=r"column 'x'.*numbers.*categorical=\['x'\]") as error:
        TableEncoder().fit(frame)
    assert "--" not in str(error.value)


def test_encoder_tolerates_one_zero_padded_number():
    assert len(TableEncoder().fit(pd.DataFrame({"x": ["1.5", "2.5"] * 99 + ["07"]})).numeric_columns) == 1


@pytest.mark.parametrize("dtype", ["int64", "Int64", "float32", "float64", "string", "object", "category", "str"])
@pytest.mark.parametrize("marker", [-999, "-999.0", "-9.99e2"])
def test_encoder_matches_missing_marker_by_value(dtype, marker):
    encoder = TableEncoder(missing=[marker]).fit(pd.DataFrame({"x": [1, 3, -999]}))
    features = encoder.transform(pd.DataFrame({"x": [-999, 3]}).astype(dtype))
    assert_array_equal(features, [[0, 1], [1, 0]])


def test_encoder_applies_decimal_comma_only_to_text():
    encoder = TableEncoder(decimal=",", missing=[-0.1]).fit(pd.DataFrame({"x": ["0,0", "2,0", "-0,10"]}))
    mixed = pd.DataFrame({"x": ["1.235", 1.125, -0.1]})
    assert_array_equal(encoder.transform(mixed), [[1234, 0], [0.125, 0], [0, 1]])
    assert_array_equal(encoder.transform(pd.DataFrame({"x": np.float32([-0.1])})), [[0, 1]])


def test_encoder_with_decimal_comma_rejects_decimal_points():
    encoder = TableEncoder(decimal=",", missing=[-0.1]).fit(pd.DataFrame({"x": ["0,0", "2,0", "-0,10"]}))
    points = pd.DataFrame({"x": ["1.125", "1.5"]})
    with pytest.raises(ValueError, match=r"row 1 holds '1.5'.*decimal='\.'"):
        encoder.transform(points)
    assert_array_equal(encoder.with_notation(".", []).transform(points), [[0.125, 0], [0.5, 0]])


def test_encoder_converts_durations_to_seconds():
    durations = pd.to_timedelta(pd.Series([-90.5, 0, 86400, 200_000, None]), "s")
    expected = TableEncoder().fit_transform(durations.dt.total_seconds().to_frame("t"))
    for column in (
        durations,
        durations.astype(str).where(durations.notna()),
        durations.map(pd.Timedelta.to_pytimedelta, na_action="ignore").astype(object),
    ):
        assert_allclose(TableEncoder().fit_transform(column.to_frame("t")), expected, atol=1e-6)


def test_encoder_reads_clock_time_as_duration_if_numeric():
    encoder = TableEncoder(numeric=["t"]).fit(pd.DataFrame({"t": ["00:01:00", "30:00:00"]}))
    assert encoder.columns_[0].mean == (60 + 30 * 3600) / 2


def test_encoder_rejects_plain_number_among_durations():
    with pytest.raises(ValueError, match="must hold durations"):
        TableEncoder().fit(pd.DataFrame({"t": pd.to_timedelta([1, 2], "s")})).transform(pd.DataFrame({"t": [5]}))


@pytest.mark.parametrize(
    "codes", [["2", "3", "5more"], [f"{i:05}" for i in range(20)], [*map(str, range(30)), *(f"V{i}" for i in range(9))]]
)
def test_encoder_treats_numeric_codes_as_categories(codes):
    assert len(TableEncoder().fit(pd.DataFrame({"c": codes * 9})).get_feature_names_out()) == len(codes)


def test_encoder_ignores_trailing_period_of_level():
    encoder = TableEncoder().fit(pd.DataFrame({"income": ["low", "high"] * 20}))
    assert_array_equal(encoder.transform(pd.DataFrame({"income": ["High.", "high"]})), [[1, 0], [1, 0]])
