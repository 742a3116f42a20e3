import math

import numpy as np
import pytest

from pft3a_fast.utils.validation import check_boolean, check_integer, check_number


@pytest.mark.parametrize(
    ("check", "value", "expected"),
    [
        (check_number, 1, 1.0),
        (check_number, np.float32(0.5), 0.5),
        (check_integer, np.int64(3), 3),
        (check_integer, 3.0, 3),
        (check_boolean, np.True_, True),
    ],
)
def test_check_returns_builtin_type(check, value, expected):
    actual = check("argument", value)
    assert actual == expected
    assert type(actual) is type(expected)


@pytest.mark.parametrize("check", [check_number, check_integer])
@pytest.mark.parametrize("value", [0, 1])
def test_check_accepts_bounds(check, value):
    assert check("argument", value, 0, 1) == value


@pytest.mark.parametrize(
    ("value", "bounds", "expected"),
    [
        (2, {"minimum": 0, "maximum": 1}, "from 0 to 1"),
        (math.nan, {"minimum": 0, "maximum": 1}, "from 0 to 1"),
        (1, {"minimum": 0, "maximum": 1, "exclusive": True}, "between 0 and 1, exclusive"),
        (-1, {"minimum": 0}, "at least 0"),
        (0, {"minimum": 0, "exclusive": True}, "greater than 0"),
        (2, {"maximum": 1}, "at most 1"),
        (1, {"maximum": 1, "exclusive": True}, "less than 1"),
        (math.inf, {"minimum": 0}, "finite"),
        (math.nan, {}, "finite"),
    ],
)
def test_check_number_rejects_value_out_of_range(value, bounds, expected):
    with pytest.raises(ValueError, match=f"^lr must be {expected}, got {value}$"):
        check_number("lr", value, **bounds)


def test_check_integer_rejects_value_out_of_range():
    with pytest.raises(ValueError, match=r"^k must be at least 1, got 0$"):
        check_integer("k", 0, 1)


@pytest.mark.parametrize("error_type", [TypeError, ValueError])
@pytest.mark.parametrize(
    ("check", "value", "expected"),
    [
        (check_number, "1", "a number"),
        (check_number, True, "a number"),
        (check_integer, 2.5, "an integer"),
        (check_integer, True, "an integer"),
        (check_boolean, "no", "True or False"),
    ],
)
def test_check_rejects_wrong_type(error_type, check, value, expected):
    with pytest.raises(error_type, match=f"^argument must be {expected}, got {value!r}$"):
        check("argument", value)
