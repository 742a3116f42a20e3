import numpy as np
from numpy.testing import assert_allclose

from pft3a_fast.tables import Report, draw_report


def test_draw_report_merges_windows_of_long_stream():
    adapted, unadapted = np.random.default_rng(0).dirichlet([1, 1], (2, 5000))
    report = Report(["a", "$b_$"], window_size=3)
    for indices in np.array_split(np.arange(5000), 7):
        report.add_predictions(adapted[indices], unadapted[indices], np.full(len(indices), -1))
    figure = draw_report(report, [0.5, 0.5], "title")
    figure.draw_without_rendering()
    proportions, edges, _ = figure.axes[1].patches[0].get_data()
    assert 100 < len(proportions) <= 200
    assert_allclose(proportions, [window.mean() for window in np.split(adapted.argmax(1), edges[1:-1].astype(int))])
