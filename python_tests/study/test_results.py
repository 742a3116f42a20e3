"""The tables of a study's results."""

import pandas as pd

from pft3a_fast.study.results import _unstack_in_order


def test_unstack_keeps_labels_of_cells_in_any_order():
    keys = [("tent", "shifted"), ("em", "shifted"), ("tent", "noise"), ("em", "noise"), ("tent", "chronological")]
    runs = pd.DataFrame(keys, columns=["name", "stream"]).assign(cell=[f"{name} {stream}" for name, stream in keys])
    table = _unstack_in_order(runs.groupby(["name", "stream"], sort=False).cell.first())
    assert list(table.index) == ["tent", "em"]
    assert list(table.columns) == ["shifted", "noise", "chronological"]
    assert [table.loc[key] for key in keys] == list(runs.cell)
