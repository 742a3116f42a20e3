"""Serve a model over HTTP, export the adapter's metrics to Prometheus, and keep its state across restarts.

pip install fastapi uvicorn prometheus_client
ADAPTER_STATE=adapter.safetensors uvicorn --app-dir examples web_server:app
"""

import contextlib
import logging
import os
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import Annotated

import prometheus_client
import torch
from fastapi import Body, FastAPI, HTTPException, Response
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from pft3a_fast import PFT3A, demo

MAX_REQUEST_ROWS = 1024
STATE_PATH = Path(os.environ.get("ADAPTER_STATE", "adapter.safetensors"))

logging.basicConfig(level=logging.INFO)  # shows the changes of verdict
device = "cuda" if torch.cuda.is_available() else "cpu"
task = demo.load()  # your own model and validation rows go here
source_rows, source_labels = (tensor.to(device) for tensor in task.source)
adapter = PFT3A(task.model.to(device), source_rows=source_rows, source_labels=source_labels)


class AdapterCollector(Collector):
    """Reads the adapter once per scrape, so that no prediction request pays for the metrics."""

    def collect(self) -> Iterator[GaugeMetricFamily]:
        for name, value in adapter.get_metrics().items():
            yield GaugeMetricFamily(name, "See PFT3A.get_metrics", value)
        drift = GaugeMetricFamily("pft3a_column_drift_score", "Above 1, the column has moved", labels=["column"])
        for name, column in adapter.diagnostics()["columns"].items():
            drift.add_metric([name], column["drift_score"] or 0)
        yield drift


@contextlib.asynccontextmanager
async def manage_state(_: FastAPI) -> AsyncIterator[None]:
    if STATE_PATH.exists():
        adapter.load(STATE_PATH)
    adapter.warmup(source_rows[:MAX_REQUEST_ROWS])
    yield
    adapter.save(STATE_PATH)


app = FastAPI(lifespan=manage_state)
prometheus_client.REGISTRY.register(AdapterCollector())


@app.post("/predict")
def predict_rows(
    rows: Annotated[list[list[float]], Body(min_length=1, max_length=MAX_REQUEST_ROWS)],
) -> list[list[float]]:
    """FastAPI runs this in a thread pool, and the adapter serializes the calls."""
    column_count = source_rows.shape[1]
    if (row_lengths := set(map(len, rows))) != {column_count}:
        raise HTTPException(422, f"each row must have {column_count} numbers, got {sorted(row_lengths)}")
    return adapter.predict_proba(torch.tensor(rows, device=device)).tolist()


@app.get("/metrics")
def export_metrics() -> Response:
    return Response(prometheus_client.generate_latest(), media_type=prometheus_client.CONTENT_TYPE_LATEST)
