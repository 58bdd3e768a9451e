"""The server under load, beside `encode` on the same inputs: three photos to each 2 s clip. About 3 minutes.

SigLIP-base runs at its own size, and then on thumbnails. Those make 2,000 requests affordable on a small CPU, and leave
little but the server's own costs to measure. The clients share the machine with the server.

Usage: python benchmarks/serving.py [--quick]
"""

import base64
import http.client
import json
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil

from material import THINGS, moving_view, photo, write_video
from measuring import DTYPE, SIGLIP, publish
from moonvit3d import Encoder, Sampling
from moonvit3d.sampling import search_sampling
from server_process import media_part, server_process

CLIENTS, SIZE, THUMBNAIL = 32, (640, 360), {"max_patches": 4}


class Reply(NamedTuple):
    status: int
    vector: np.ndarray | None
    seconds: float  # from the first try
    refusal_seconds: list[float]
    server_bytes: int


def write_inputs(folder: Path) -> list[Path]:
    paths = []
    for name, file in THINGS.items():
        picture = photo(file)
        for side in (384, 512, 640):
            paths.append(folder / f"{name}-{side}.jpg")
            picture.resize((side, side * picture.height // picture.width)).save(paths[-1], quality=90)
        frames = (moving_view(picture, SIZE, step / 48) for step in range(48))
        paths.append(write_video(folder / f"{name}.mp4", frames, options={"preset": "veryfast"}))
    return paths


def send_all(port: int, server: psutil.Process, bodies: list[bytes], clients: int) -> list[Reply]:
    """Each client sends its next request when the last is answered. After a 429 it waits as long as it is told."""
    waiting, replies = iter(list(enumerate(bodies))), {}

    def client() -> None:
        with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
            for index, body in waiting:
                began, refusals = time.perf_counter(), []
                while True:
                    sent = time.perf_counter()
                    connection.request("POST", "/v1/embeddings", body, {"Content-Type": "application/json"})
                    answer = json.load(response := connection.getresponse())
                    if response.status != 429:
                        break
                    refusals.append(time.perf_counter() - sent)
                    time.sleep(float(response.headers["Retry-After"]))
                vector = answer.get("data") and np.frombuffer(base64.b64decode(answer["data"][0]["embedding"]), "<f4")
                seconds = time.perf_counter() - began
                replies[index] = Reply(response.status, vector, seconds, refusals, server.memory_info().rss)

    with ThreadPoolExecutor(clients) as pool:
        for each in [pool.submit(client) for _ in range(clients)]:
            each.result()
    return [replies[index] for index in range(len(bodies))]


def percentiles(seconds: list[float]) -> dict[str, float]:
    return {f"p{rank}": round(float(np.percentile(seconds, rank)), 3) for rank in (50, 99) if seconds}


class Contest:
    def __init__(self, paths: list[Path], port: int, process_id: int) -> None:
        self._paths, self._port, self._server = paths, port, psutil.Process(process_id)
        self._encoder = Encoder.from_pretrained(SIGLIP, device="cpu", dtype=DTYPE)

    def run(self, sampling: dict[str, Any], requests: int, clients: int, encoded: int) -> dict[str, Any]:
        """`encode` takes `encoded` inputs before the server's turn and again after it, in case the speed drifts."""
        paths, fields = self._paths[:encoded], {"sampling": sampling, "encoding_format": "base64"}
        messages = ([{"role": "user", "content": [media_part(path)]}] for path in paths)
        bodies = [json.dumps(fields | {"messages": each}).encode() for each in messages]
        inputs = [paths[index % len(paths)].read_bytes() for index in range(encoded)]
        own = search_sampling(Sampling(**sampling), self._encoder.model)

        times = [time.perf_counter()]
        expected = [each.vector.numpy() for each in self._encoder.encode(inputs, own, tokens=False)]
        times.append(time.perf_counter())
        replies = send_all(self._port, self._server, [bodies[n % len(paths)] for n in range(requests)], clients)
        times.append(time.perf_counter())
        self._encoder.encode(inputs, own, tokens=False)
        before, serving, after = np.diff([*times, time.perf_counter()]).tolist()

        rate, encode_rate = requests / serving, 2 * encoded / (before + after)
        errors = [abs(r.vector - expected[n % len(paths)]).max() for n, r in enumerate(replies) if r.status == 200]
        refusals = [seconds for reply in replies for seconds in reply.refusal_seconds]
        quarters = np.array_split([reply.server_bytes / 1e6 for reply in replies], 4)
        return {
            "sampling": sampling,
            "clients": clients,
            "statuses": Counter(str(reply.status) for reply in replies),
            "requests_per_second": round(rate, 2),
            "encode_inputs_per_second": round(encode_rate, 2),
            "share_of_encode": round(rate / encode_rate, 3),
            "largest_vector_difference": float(max(errors)),
            "latency_seconds": percentiles([reply.seconds for reply in replies]),
            "refusals": len(refusals),
            "refusal_seconds": percentiles(refusals),
            "median_server_mb_by_quarter": [round(float(np.median(each))) for each in quarters],
        }


if __name__ == "__main__":
    scale = 8 if "--quick" in sys.argv[1:] else 1
    with tempfile.TemporaryDirectory() as folder, server_process("--model", SIGLIP) as started:
        contest = Contest(write_inputs(Path(folder)), *started)
        contest.run({}, 4, 4, 4)  # warms both up
        results = {
            "dtype": DTYPE,
            "full_size": contest.run({}, 64 // scale, CLIENTS, max(4, 16 // scale)),
            "thumbnails": contest.run(THUMBNAIL, 2000 // scale, CLIENTS, 128 // scale),
            "overload": contest.run(THUMBNAIL, 640 // scale, 10 * CLIENTS, 64 // scale),
        }
    if scale > 1:
        print(json.dumps(results, indent=1))  # only shows that it runs, so it is not kept
    else:
        publish("serving", results)
