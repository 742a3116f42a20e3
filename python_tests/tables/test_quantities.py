import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from pft3a_fast.tables import ColumnType, Notation, NumberParser, TableEncoder, infer_column_types


def parse_cells(training_cells, cells, **notation_options):
    notation = Notation(**notation_options)
    parser = NumberParser.fit(pd.Series(training_cells, name="x"), notation)
    return parser.parse_column(pd.Series(cells, name="x"), notation)


@pytest.mark.parametrize(
    ("cells", "expected", "options"),
    [
        (["$1234", "$1,234", "$1,234.50", "$.5", "7"], [1234, 1234, 1234.5, 0.5, 7], {}),
        (["-$5", "$-6", "($1,007.00)", "$ (8)", " $ -  ", "n/a"], [-5, -6, -1007, -8, 0, np.nan], {}),
        (["12.50 €", "€1.234", "€ 3"], [12.5, 1.234, 3], {}),
        (["1.234,50 €", "1.234 €", "-0,5\u00a0€"], [1234.5, 1234, -0.5], {"decimal": ","}),
        (["CHF 1'234.50", "12 CHF"], [1234.5, 12], {"decimal": "."}),
        (["R$ 1.234,50", "R$5"], [1234.5, 5], {"decimal": ","}),
        (["56.70%", "-3 %", "(2.5%)", "0"], [56.7, -3, -2.5, 0], {}),
        (["72.5 kg", "80kg", "1e2 kg", "65"], [72.5, 80, 100, 65], {}),
        (["72.5 kg", "-999 kg", "-999"], [72.5, np.nan, np.nan], {"missing": [-999]}),
        (["1 year", "2 years"], [1, 2], {}),
        (["\u22123.5 °C", "4°C"], [-3.5, 4], {}),
        (["5.5 kg/m2", "6 kg/m2"], [5.5, 6], {}),
        (["1,200.5 sq ft", "900 sq ft"], [1200.5, 900], {}),
        (["$5k", "$7.5k"], [5, 7.5], {}),
        (["1,234.5", "1,234,567", "(3.5)", "4.5-"], [1234.5, 1234567, -3.5, -4.5], {}),
    ],
    ids=str,
)
def test_formatted_numbers_are_read_as_numbers(cells, expected, options):
    assert infer_column_types(pd.DataFrame({"x": cells * 3}), notation=Notation(**options)) == [ColumnType.NUMBER]
    assert_array_equal(parse_cells(cells, cells, **options), expected)


@pytest.mark.parametrize(
    ("training_cells", "cells"),
    [(["$1", "$2"], [1200.0, 3.0]), (["1 kg", "2 kg"], ["1200", "3 kg"]), ([1, 2], ["£1,200", "3"])],
)
def test_parser_accepts_omitted_unit_or_added_currency(training_cells, cells):
    assert_array_equal(parse_cells(training_cells, cells), [1200, 3])


@pytest.mark.parametrize(
    ("training_cells", "cells", "message"),
    [
        (["1 kg"], ["1 kg", "160 lb"], "in 'kg', but row 1 holds '160 lb'. Convert it to 'kg'"),
        (["$1"], ["€5"], r"in '\$', but row 0 holds '€5'"),
        ([1], ["$5", "$6", "€5"], "row 2 holds '€5'"),
        (["56%"], [0.56], "in '%', but row 0 holds '0.56'. Convert it to '%'"),
        (["5k"], ["5000"], "in 'k', but row 0 holds '5000'"),
        ([0.56], ["56%"], "row 0 holds '56%'.*remove '%'"),
        ([5000], ["5k"], "remove 'k'"),
        (["1 kg"], ["1,234 kg"], r"decimal=',' or decimal='\.'$"),
        (["1 kg"], ["1,234 kg", "1,5 kg"], "mark: decimal=','$"),
        (["1 kg"], ["1,234 kg", "1.5 kg"], r"mark: decimal='\.'$"),
        (["1 kg"], ["1,5 kg", "1.5 kg"], "Write a number there$"),
        (["1 €"], ["1.234 €", "950 €"], "'1.234 €', which is ambiguous.*decimal=','"),
        (["$1"], ["$1,5"], "mark: decimal=','$"),
        (["$1"], ["-$-5"], "Write a number there$"),
    ],
    ids=str,
)
def test_parser_rejects_ambiguous_cell(training_cells, cells, message):
    with pytest.raises(ValueError, match=f"column 'x'.*{message}"):
        parse_cells(training_cells, cells)


@pytest.mark.parametrize("other_cells", [["160 lb"], ["160.5 lb", "161 lb"] * 20, ["unknown"] * 20, ["> 99 kg"]])
def test_inference_never_treats_measurements_as_categories(other_cells):
    frame = pd.DataFrame({"x": [f"{value}.5 kg" for value in range(60, 90)] * 2 + other_cells})
    with pytest.raises(ValueError, match=r"column 'x'.*categorical=\['x'\]"):
        infer_column_types(frame)
    assert infer_column_types(frame, categorical=["x"]) == [ColumnType.CATEGORY]


@pytest.mark.parametrize(
    "levels",
    [
        ["3G", "4G", "5G"],
        ["1st", "2nd", "3rd", *(f"{day}th" for day in range(4, 21))],
        ["1 week", "1 month", "1 year"],
        ["< 1 year", "1 year", "2 years", "10+ years"],
        ["$0-$10", "$10-$20"],
        [f"{year}Q{quarter}" for year in range(2000, 2010) for quarter in range(1, 5)],
        [f"{number} {street} St" for number in (1, 2, 3) for street in ("Elm", "Oak", "Ash", "Fir", "Yew", "Bay")],
    ],
    ids=lambda levels: levels[0],
)
def test_inference_keeps_levels_with_digits_categorical(levels):
    assert infer_column_types(pd.DataFrame({"x": levels * 5})) == [ColumnType.CATEGORY]


def test_encoder_restores_unit():
    encoder = TableEncoder.from_dict(TableEncoder().fit(pd.DataFrame({"x": ["1 kg", "3 kg"]})).to_dict())
    assert_array_equal(encoder.transform(pd.DataFrame({"x": ["4 kg"]})), [[2]])
