"""How much memory this process may still take."""

from pathlib import Path

import psutil

from moonvit3d.errors import MediaError

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def available_bytes() -> int:
    available = psutil.virtual_memory().available
    if _CONTAINER_LIMIT.exists() and (limit := _CONTAINER_LIMIT.read_text().strip()).isdigit():
        return min(available, int(limit) - psutil.Process().memory_info().rss)  # psutil reports the host's memory
    return available


def require_room_for_tokens(name: str, output_bytes: int, other_bytes: int = 0) -> None:
    """Refuse, before any work is done, output that could not be kept."""
    free = available_bytes()
    if output_bytes + other_bytes > free:
        raise MediaError(
            f"{name}: keeping the tokens needs {(output_bytes + other_bytes) / 1e9:.1f} GB of memory, and "
            f"{free / 1e9:.1f} GB is free. Keep only vectors (--no-tokens, tokens=False), set a budget "
            "(--max-tokens, max_tokens=), or use Encoder.stream."
        )
