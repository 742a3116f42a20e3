import torch

from pft3a_fast.shifts import serve_stream


def test_serve_stream_sends_late_labels_after_their_batch():
    events = []

    def predict_batch(x):
        events.append(len(x))
        return x

    predict_batch.feedback = lambda x, labels: events.append((x[:, 0].tolist(), labels.tolist()))
    result = serve_stream(predict_batch, torch.arange(210.0)[:, None], 100, torch.arange(210))
    assert events == [100, ([0, 1, 2],) * 2, 100, ([100, 101, 102],) * 2, 10]
    assert result.log_probabilities.shape == (210, 2)
