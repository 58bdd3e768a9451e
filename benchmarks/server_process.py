"""Runs `moonvit3d serve` as a user would, on a free port of loopback."""

import base64
import shutil
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit


@contextmanager
def server_process(*options: str) -> Iterator[tuple[int, int]]:
    """Yields its port and its process id."""
    command = [sys.executable, "-m", "moonvit3d", "serve", "--port", "0", "--device", "cpu", *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            while not (line := process.stderr.readline()).startswith("Serving"):
                print(line or sys.exit("The server did not start."), end="", file=sys.stderr)
            threading.Thread(target=shutil.copyfileobj, args=(process.stderr, sys.stderr), daemon=True).start()
            yield urlsplit(line.split()[-1]).port, process.pid
        finally:
            process.terminate()
            process.wait()


def media_part(path: Path) -> dict[str, Any]:
    kind, media_type = ("video_url", "video/mp4") if path.suffix == ".mp4" else ("image_url", "image/jpeg")
    return {"type": kind, kind: {"url": f"data:{media_type};base64,{base64.b64encode(path.read_bytes()).decode()}"}}
