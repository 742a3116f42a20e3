"""examples/web_server.py in a process of its own, on loopback."""

import contextlib
import http.client
import json
import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families

from pft3a_fast import demo

EXAMPLES = Path(__file__).parents[1] / "examples"
TIMEOUT_SECONDS = 180


@contextlib.contextmanager
def run_server(directory):
    """Yield the port. The socket listens already, so a request waits until the server has started."""
    with socket.create_server(("127.0.0.1", 0)) as listener, (directory / "log").open("a") as log:
        options = ["--app-dir", EXAMPLES, "--fd", str(listener.fileno()), "--no-access-log"]
        server = subprocess.Popen(
            [sys.executable, "-m", "uvicorn", *options, "web_server:app"],
            env=os.environ | {"ADAPTER_STATE": str(directory / "state"), "OMP_NUM_THREADS": "1"},
            cwd=directory,
            stderr=log,
            pass_fds=[listener.fileno()],
        )
        port = listener.getsockname()[1]
    try:
        yield port
        server.send_signal(signal.SIGTERM)
        server.wait(TIMEOUT_SECONDS)
    finally:
        server.kill()


def send_request(port, path, rows=None):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=TIMEOUT_SECONDS)) as connection:
        method, body = ("GET", None) if rows is None else ("POST", json.dumps(rows))
        connection.request(method, path, body, {"Content-Type": "application/json"})
        response = connection.getresponse()
        return response.status, response.read().decode()


def scrape_metrics(port):
    families = text_string_to_metric_families(send_request(port, "/metrics")[1])
    return {sample.name: sample.value for family in families for sample in family.samples}


def measure_accuracy(port, rows, labels):
    """Send `rows` from four clients at once, in requests of 50."""
    with ThreadPoolExecutor(4) as clients:
        responses = list(clients.map(lambda batch: send_request(port, "/predict", batch.tolist()), rows.split(50)))
    probabilities = torch.cat([torch.tensor(json.loads(body)) for _, body in responses])
    return (probabilities.argmax(1) == labels).double().mean().item()


@pytest.mark.slow
def test_web_server_reports_shift_across_restart(tmp_path):
    task = demo.load()
    rows, labels = task.unshifted
    usual = torch.arange(len(rows))[-3000:]
    shifted = usual[torch.multinomial(1.0 + 9 * labels[usual], 3000, replacement=True)]
    unadapted_accuracy = (task.model(rows[shifted]).argmax(1) == labels[shifted]).double().mean().item()

    with run_server(tmp_path) as port:
        measure_accuracy(port, rows[usual], labels[usual])
        assert scrape_metrics(port)["pft3a_shift_none"] == 1
        assert send_request(port, "/predict", [[1.0, 2.0]])[0] == 422
        measure_accuracy(port, rows[shifted], labels[shifted])
        before = scrape_metrics(port)
    assert (before["pft3a_rows"], before["pft3a_shift_label_shift"]) == (6000, 1)
    assert before["pft3a_target_prior_class_1"] == pytest.approx(labels[shifted].double().mean().item(), abs=0.1)
    assert "to 'label shift'" in (tmp_path / "log").read_text()

    with run_server(tmp_path) as port:
        after = scrape_metrics(port)
        assert measure_accuracy(port, rows[shifted[:500]], labels[shifted[:500]]) > unadapted_accuracy + 0.1
    for name in ("rows", "gathered_rows", "shift_label_shift", "strength"):
        assert after[f"pft3a_{name}"] == before[f"pft3a_{name}"]
