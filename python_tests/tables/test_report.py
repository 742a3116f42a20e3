import json
import math

from pft3a_fast.tables import Report


def test_format_json_replaces_non_finite_numbers_with_null():
    diagnostics = {"kl": math.nan, "columns": {"age": {"drift_score": math.inf}}, "interval": (-math.inf, 0.5)}
    document = json.loads(Report(["a", "b"], window_size=10).format_json(diagnostics))
    assert document["kl"] is None
    assert document["columns"] == {"age": {"drift_score": None}}
    assert document["interval"] == [None, 0.5]
