"""Validation of scalar arguments. Each function returns its value as a built-in type, or raises an error naming it."""

import math
import numbers
import operator
from typing import Any


class ArgumentTypeError(TypeError, ValueError):
    """An argument has the wrong type. It is also a `ValueError`, so that one handler catches every invalid option."""


def check_number(
    name: str, value: Any, minimum: float = -math.inf, maximum: float = math.inf, *, exclusive: bool = False
) -> float:
    """Return `value` as a finite float from `minimum` to `maximum`. With `exclusive`, the bounds are invalid too."""
    # The built-in types come first, because an `isinstance` call with an abstract class is slow.
    if isinstance(value, bool) or not isinstance(value, (float, int, numbers.Real)):
        raise ArgumentTypeError(f"{name} must be a number, got {value!r}")
    number = float(value)
    if not -math.inf < number < math.inf:
        is_bounded = minimum > -math.inf and maximum < math.inf
        expected = _describe_range(minimum, maximum, exclusive) if is_bounded else "finite"
        raise ValueError(f"{name} must be {expected}, got {value}")
    if not (minimum < number < maximum if exclusive else minimum <= number <= maximum):
        raise ValueError(f"{name} must be {_describe_range(minimum, maximum, exclusive)}, got {value}")
    return number


def check_integer(name: str, value: Any, minimum: float = -math.inf, maximum: float = math.inf) -> int:
    """Return `value` as an int from `minimum` to `maximum`. A float without a fractional part is accepted."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, bool) or not (isinstance(value, int) or hasattr(value, "__index__")):
        raise ArgumentTypeError(f"{name} must be an integer, got {value!r}")
    if not minimum <= value <= maximum:
        raise ValueError(f"{name} must be {_describe_range(minimum, maximum, exclusive=False)}, got {value}")
    return operator.index(value)


def check_boolean(name: str, value: Any) -> bool:
    """Return `value` as a bool. NumPy's booleans, 0 and 1 are accepted."""
    if value not in (True, False):
        raise ArgumentTypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def _describe_range(minimum: float, maximum: float, exclusive: bool) -> str:
    if maximum == math.inf:
        return f"greater than {minimum}" if exclusive else f"at least {minimum}"
    if minimum == -math.inf:
        return f"less than {maximum}" if exclusive else f"at most {maximum}"
    return f"between {minimum} and {maximum}, exclusive" if exclusive else f"from {minimum} to {maximum}"
