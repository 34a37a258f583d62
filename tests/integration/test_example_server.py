"""The example server under load. SERVER_REQUESTS sets how many requests it gets."""

import os
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from prometheus_client.parser import text_string_to_metric_families

from tests.support.servers import run_server

EXAMPLES = Path(__file__).parents[2] / "examples"
SERVER_COMMAND = ["uvicorn", "server:app", "--port={port}", "--log-level=error"]
REQUEST_COUNT, CLIENT_COUNT, ROUND_COUNT = int(os.environ.get("SERVER_REQUESTS", 200)), 16, 5
WORDS = ["index", "kernel", "naïve", "river", "seven", "table", "under", "wraps"]
# The embedding table is past any such limit, so without this every request would be oversized.
LOWERED_LIMIT = {"BIGSAFE_LIMIT": "600_000", "BIGSAFE_ALLOW": "onnx.Gather"}
# By default glibc keeps large freed blocks, a varying 10% of the process that would hide a leak.
MALLOC_SETTINGS = {"MALLOC_MMAP_THRESHOLD_": "65536"}


def generate_texts(rng, count, length):
    return [" ".join(rng.choices(WORDS, k=length - i)) for i in range(count)]


def read_resident_megabytes(pid):
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * 4096 / 1e6


def test_mixed_requests_from_many_clients():
    rng = random.Random(0)
    small = [generate_texts(rng, rng.randint(1, 2), rng.randint(3, 12)) for _ in range(18)]
    # The first is oversized by its attention scores, the second by its batch.
    oversized = [generate_texts(rng, 1, 230), generate_texts(rng, 14, 30)]
    bodies = small + oversized
    with run_server(SERVER_COMMAND, EXAMPLES, BIGSAFE_MODE="off") as (client, _):
        expected = [client.post("/embed", json=body).json() for body in bodies]

    def send_request(request):
        index, strict = request
        response = client.post("/embed", json=bodies[index], params={"strict": strict})
        if strict and index >= len(small):
            assert response.status_code == 413
            return "raised"
        assert response.status_code == 200
        np.testing.assert_allclose(response.json(), expected[index], atol=1e-5)
        return "chunked" if index >= len(small) else "small"

    outcomes, memory = [], []
    with (
        run_server(SERVER_COMMAND, EXAMPLES, **LOWERED_LIMIT, **MALLOC_SETTINGS) as (client, pid),
        ThreadPoolExecutor(CLIENT_COUNT) as pool,
    ):
        for _ in range(ROUND_COUNT):
            count = REQUEST_COUNT // ROUND_COUNT
            outcomes += pool.map(
                send_request,
                [(rng.randrange(len(bodies)), rng.random() < 0.5) for _ in range(count)],
            )
            memory.append(round(read_resident_megabytes(pid)))
        metrics = {
            m.name: m.samples for m in text_string_to_metric_families(client.get("/metrics").text)
        }
    print(f"MB after each round: {memory}; {[(o, outcomes.count(o)) for o in set(outcomes)]}")
    for action in ("raised", "chunked"):
        samples = (s for s in metrics["bigsafe_events"] if s.labels["action"] == action)
        assert sum(sample.value for sample in samples) == outcomes.count(action) > 0
    # The runtime's arenas grow until they have served the peak load.
    assert memory[-1] < memory[1] * (1.05 if REQUEST_COUNT >= 5000 else 1.5), memory


def test_strict_server_answers_413_and_keeps_serving():
    with run_server(SERVER_COMMAND, EXAMPLES, BIGSAFE_MODE="strict", **LOWERED_LIMIT) as (
        client,
        _,
    ):
        statuses = [client.post("/embed", json=["word " * n]).status_code for n in (400, 3, 400, 3)]
    assert statuses == [413, 200, 413, 200]
