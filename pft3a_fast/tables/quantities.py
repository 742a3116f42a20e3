"""Formatted numbers: money, percentages, unit suffixes, thousands separators and accounting negatives."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from pft3a_fast.tables import cells
from pft3a_fast.tables.notation import NUMBER_PATTERNS, SEPARATOR_PATTERNS

_CURRENCY = r"[A-Z]{0,2}[$\xa2-\xa5\u0e3f\u20a0-\u20bf]|USD|EUR|GBP|JPY|CNY|INR|CHF|CAD|AUD|SEK|NOK|DKK|PLN|BRL|MXN"
_LETTER = r"[^\W\d_]"
_UNIT_SYMBOL = rf"(?:{_LETTER}|[%‰°℃℉$\xa2-\xa5\u20a0-\u20bf]|/(?!\d))"
_CURRENCY_PATTERN = re.compile(_CURRENCY)
_QUANTITY_PATTERN = re.compile(
    rf"""
    (?P<prefix_signs>[-+(]?) \s* (?P<currency>{_CURRENCY})? \s* (?P<infix_signs>[-+(]?)
    (?P<digits>[.,]?[0-9](?:[0-9.,'\u2019\s]*[0-9])?(?:[eE][-+]?[0-9]{{1,4}})?) \s*
    (?!(?:st|nd|rd|th)$)  # ordinals are not units
    (?P<suffix>{_UNIT_SYMBOL}{{1,12}}(?:(?<=m)[23])?(?:\ {_LETTER}{{1,8}})?)? \.?
    (?P<suffix_signs>[-)]?)
    """,
    re.VERBOSE,
)
_ACCOUNTING_ZERO_PATTERN = re.compile(rf"({_CURRENCY})\s*-|-\s*({_CURRENCY})")
_IS_NEGATIVE_BY_SIGNS = {"": False, "+": False, "-": True, "()": True}
_DECIMAL_POINT_CURRENCIES = frozenset({"$", "US$", "USD", "£", "GBP", "¥", "₹"})
_MULTIPLIERS = frozenset({"k", "m", "mm", "mn", "mio", "b", "bn", "thousand", "million", "billion"})


class Quantity(NamedTuple):
    digits: str  # as written, with any separators and decimal mark
    is_negative: bool
    unit: str  # such as "$", "%", "kg", "$ k", or ""

    def parse_value(self, decimal: str | None) -> float | None:
        """Return None if `digits` is invalid under the decimal mark, or has no single value without one."""
        if decimal is None and "," not in self.digits:
            text = self.digits
        elif decimal or self._implies_decimal_point():
            decimal = decimal or "."
            if not re.fullmatch(NUMBER_PATTERNS[decimal], self.digits):
                return None
            text = re.sub(SEPARATOR_PATTERNS[decimal], "", self.digits).replace(decimal, ".")
        else:
            return None
        if not cells.NUMBER_PATTERN.fullmatch(text):
            return None
        return -float(text) if self.is_negative else float(text)

    def _implies_decimal_point(self) -> bool:
        return "." in self.digits or self.digits.count(",") > 1 or self.unit in _DECIMAL_POINT_CURRENCIES


def split_quantity(text: str) -> Quantity | None:
    """Split a text such as ($1,234.50), 56.7% or -3 °C. Return None if it is not a formatted number."""
    text = text.replace("\u2212", "-")
    if zero_match := _ACCOUNTING_ZERO_PATTERN.fullmatch(text):
        return Quantity("0", False, zero_match[1] or zero_match[2])
    match = _QUANTITY_PATTERN.fullmatch(text)
    if match is None:
        return None
    signs = match["prefix_signs"] + match["infix_signs"] + match["suffix_signs"]
    if signs not in _IS_NEGATIVE_BY_SIGNS:
        return None
    suffix = match["suffix"] or ""
    if re.fullmatch(r"[a-z]{2,}s", suffix):  # 1 year and 2 years share a unit
        suffix = suffix[:-1]
    return Quantity(match["digits"], _IS_NEGATIVE_BY_SIGNS[signs], f"{match['currency'] or ''} {suffix}".strip())


def infer_unit(text_counts: Mapping[str, int]) -> str:
    """Return the most frequent unit. A currency takes precedence over no unit, because it is often omitted."""
    unit_counts: Counter[str] = Counter()
    for text, count in text_counts.items():
        if quantity := split_quantity(text):
            unit_counts[quantity.unit] += count
    units = [unit for unit, _ in unit_counts.most_common()]
    return units[0] if units and units[0] else next(filter(is_currency, units), "")


def is_currency(unit: str) -> bool:
    return bool(_CURRENCY_PATTERN.fullmatch(unit))


def may_have_decimal_comma(unit: str) -> bool:
    """Return whether `unit` is a currency that is commonly written with a decimal comma, such as the euro."""
    return is_currency(unit) and unit not in _DECIMAL_POINT_CURRENCIES


def is_scaled(unit: str) -> bool:
    """Return whether a number without `unit` is ambiguous: 56.7% may be 56.7 or 0.567, and 5k may be 5 or 5000."""
    return any(word.lower() in _MULTIPLIERS or word[0] in "%‰" for word in unit.split())
