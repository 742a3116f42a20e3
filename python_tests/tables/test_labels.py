import datetime

import numpy as np
import pandas as pd
import pytest

from pft3a_fast.tables.labels import MISSING, UNKNOWN, encode_labels, find_classes


@pytest.mark.parametrize(
    ("cells", "classes"),
    [
        (["10", "2", "NA", None], [2, 10]),
        (["1", "0", "1.0"], [0, 1]),
        (["1.0", "0.0"], [0.0, 1.0]),
        (["007", "010"], ["007", "010"]),
        (["1.1", "1.10"], ["1.1", "1.10"]),
        (["True", "False"], [False, True]),
        (["TRUE", "FALSE"], ["FALSE", "TRUE"]),
        (["NA", "EU", " EU", "None"], ["EU", "NA", "None"]),
        (pd.Categorical([3, 1], categories=[3, 2, 1]), [1, 3]),
        ([datetime.date(2020, 1, 2), datetime.date(2020, 1, 1)], ["2020-01-01", "2020-01-02"]),
    ],
)
def test_find_classes_preserves_names(cells, classes):
    assert repr(find_classes(pd.Series(cells))) == repr(classes)


def test_encode_labels_matches_any_format():
    labels = pd.Series([1.0, "0", True, None, "NA", 2], dtype=object)
    assert encode_labels(labels, [0, 1]).tolist() == [1, 0, 1, MISSING, MISSING, UNKNOWN]
    assert encode_labels(pd.Series(["NA", "eu", None]), ["EU", "NA"]).tolist() == [1, 0, MISSING]


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["a", "a", None], "2 classes"),
        (["Yes", "no", "yes"], "both 'Yes' and 'yes'"),
        (["yes", "no", "yes."], r"both 'yes' and 'yes\.'"),
        (["Y", "N", "y"], "both 'Y' and 'y'"),
        (np.linspace(0, 1, 99), "measurement"),
    ],
)
def test_find_classes_rejects_invalid_column(cells, message):
    with pytest.raises(ValueError, match=message):
        find_classes(pd.Series(cells, name="y"))
