"""Decodes jobs on threads, a bounded step ahead of the model, and packs their groups into batches."""

import atexit
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from contextvars import copy_context
from dataclasses import dataclass, field
from itertools import islice
from os import PathLike
from typing import NamedTuple

import torch

from moonvit3d.inference.jobs import Batch, Event, Finished, Job, Started, decode, patch_count
from moonvit3d.media import Cancellation
from moonvit3d.media.pool import pool
from moonvit3d.model import MoonViT3D
from moonvit3d.preprocess import cost

_MAX_DEFAULT_WORKERS = 8  # each may hold a whole photo
_BATCHES_AHEAD = 2
_STOP_TIMEOUT_SECONDS = 5  # a thread that is waiting for a camera cannot be interrupted; it ends with its next frame
_PATIENCE_SECONDS = 0.005  # how long a server's batch that is not full waits for more
_SLOW_TURN_SECONDS, _STUCK_TURN_SECONDS = 0.3, 3


class _Item(NamedTuple):
    job: Job
    event: Event
    room: int  # that it takes in a batch, in patches


@dataclass(eq=False)
class _Lane:
    """The events of one job that are decoded, and not yet in a batch."""

    job: Job
    items: deque[_Item] = field(default_factory=deque)
    buffered: int = 0  # their `_memory_share`s
    last_taken: float = field(default_factory=time.perf_counter)
    cancellation: Cancellation = field(default_factory=Cancellation)


class Batcher:
    """Batches a list of jobs in order. The batches depend neither on timing nor on the number of `workers`.

    Each job is decoded on one thread from start to end, since a caller's iterable of frames may be tied to a thread.
    """

    _is_open = False  # to more jobs

    def __init__(self, model: MoonViT3D, jobs: Iterable[Job], *, decoder: str, workers: int | None) -> None:
        self._config, self._capacity, self._decoder = model.config, cost.batch_patches(model.device.type), decoder
        self._workers = workers or min(torch.get_num_threads(), _MAX_DEFAULT_WORKERS)
        pool.size = max(pool.size, self._workers)  # so that no worker waits for another's decoder process
        self._resizing = ThreadPoolExecutor(self._workers, "moonvit3d-resize") if self._workers > 1 else None
        self._changed = threading.Condition()  # guards everything below
        self._waiting = deque(jobs)
        self._lanes: list[_Lane] = []
        self._decoding: list[Job] = []
        self._threads: list[threading.Thread] = []
        atexit.register(self.stop)  # a decoder that is still running would crash the interpreter as it shuts down
        for _ in range(min(self._workers, len(self._waiting))):
            self._start_thread(self._work)

    def batches(self) -> Iterator[Batch]:
        """Each holds patches up to the capacity, or one larger group. An empty one says that no more is ready now."""
        batch: Batch = []
        filled, began = 0, 0.0
        while batch or not self._has_ended():
            if not (item := self._take(timeout=0)):
                yield []
                item = self._take(self._patience(began) if batch else None)
            if batch and (not item or filled + item.room > self._capacity):
                yield batch
                batch, filled = [], 0
            if item:
                began = began if batch else time.monotonic()
                batch.append((item.job, item.event))
                filled += item.room
                # It leaves now if it has no work for the model, or no room for another group of this size.
                if not filled or filled + item.room > self._capacity:
                    yield batch
                    batch, filled = [], 0
        yield []

    def cancel(self, job: Job) -> None:
        """Stop decoding a job, and drop those of its events that are not in a batch yet."""
        with self._changed:
            for lane in [lane for lane in self._lanes if lane.job is job]:
                lane.cancellation.cancel()
                self._lanes.remove(lane)
            self._changed.notify_all()

    def stop(self) -> None:
        """Cancel every job, and wait for the threads."""
        atexit.unregister(self.stop)
        with self._changed:
            self._is_open = False
            self._waiting.clear()
            for lane in self._lanes.copy():
                self.cancel(lane.job)
            self._changed.notify_all()
        give_up = time.monotonic() + _STOP_TIMEOUT_SECONDS
        for thread in self._threads:
            if thread is not threading.current_thread():  # the garbage collector can run this on any thread
                thread.join(max(0, give_up - time.monotonic()))
        if self._resizing:
            self._resizing.shutdown(wait=False)

    def _has_ended(self) -> bool:
        with self._changed:
            return not (self._is_open or self._waiting or self._lanes)

    def _take(self, timeout: float | None) -> _Item | None:
        with self._changed:
            self._changed.wait_for(lambda: self._next_lane() or self._has_ended(), timeout)
            if not (lane := self._next_lane()):
                return None
            item = lane.items.popleft()
            lane.buffered, lane.last_taken = lane.buffered - self._memory_share(item), time.perf_counter()
            if isinstance(item.event, Finished):
                self._lanes.remove(lane)
            self._changed.notify_all()
            return item

    def _next_lane(self) -> _Lane | None:
        return self._lanes[0] if self._lanes and self._lanes[0].items else None

    def _patience(self, began: float) -> float | None:
        """How much longer a batch that is not full waits for the next event. None is without limit."""
        return None

    def _backlog(self, lane: _Lane) -> int:
        """How much is buffered that leaves before this lane's next event."""
        return sum(each.buffered for each in self._lanes[: self._lanes.index(lane) + 1])

    def _has_room(self, lane: _Lane) -> bool:
        return lane.cancellation.is_cancelled or self._backlog(lane) < _BATCHES_AHEAD * self._capacity

    def _memory_share(self, item: _Item) -> int:
        return max(item.room, self._capacity // 1024)  # events without patches must not pile up either

    def _start_thread(self, target: Callable[[], None]) -> threading.Thread:
        run = copy_context().run  # with the caller's isolation and limit on pixels
        thread = threading.Thread(target=run, args=(target,), name="moonvit3d-decode", daemon=True)
        thread.start()
        self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
        return thread

    def _work(self) -> None:
        """Decodes one waiting job after another."""
        while True:
            with self._changed:
                self._changed.wait_for(lambda: not self._waiting or self._can_start(self._waiting[0]))
                if not self._waiting:
                    return
                self._lanes.append(lane := _Lane(self._waiting.popleft()))
                self._decoding.append(lane.job)
            copy_context().run(self._fill, lane)  # so that this job's cancellation does not apply to the next
            with self._changed:
                self._decoding.remove(lane.job)
                self._changed.notify_all()

    def _can_start(self, job: Job) -> bool:
        # An open file or reader that is in the list twice has only one position.
        is_shared = any(each.media is job.media for each in self._decoding)
        is_busy = is_shared and not isinstance(job.media, str | bytes | PathLike)
        return not is_busy and (not self._lanes or self._has_room(self._lanes[-1]))

    def _decode(self, lane: _Lane) -> Generator[Event, None, None]:
        return decode(lane.job, self._config, self._decoder, self._resizing)

    def _fill(self, lane: _Lane) -> None:
        """Decodes a job into its lane, and pauses whenever it is too far ahead of the model."""
        lane.cancellation.watch()
        at_once = lane.job.at_once
        with closing(self._decode(lane)) as events:
            for event in events:
                at_once |= isinstance(event, Started) and event.is_live
                item = _Item(lane.job, event, self._capacity if at_once and patch_count(event) else patch_count(event))
                with self._changed:
                    lane.items.append(item)
                    lane.buffered += self._memory_share(item)
                    self._changed.notify_all()
                    if isinstance(event, Finished):
                        return
                    self._changed.wait_for(lambda: self._has_room(lane))
                if lane.cancellation.is_cancelled:
                    return


@dataclass(eq=False)
class _Turn:
    """A job's turn to decode one event."""

    was_slow: bool  # in its last turn
    began: float = math.inf

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.began

    def holds_up(self, other: "_Turn") -> bool:
        """A quick job waits for no slow one, and no job waits for one that may be hanging."""
        if other.was_slow:
            return self.seconds < _STUCK_TURN_SECONDS
        return not self.was_slow and self.seconds < _SLOW_TURN_SECONDS


class FairBatcher(Batcher):
    """For a server: jobs come at any time and take turns, so that a long or hanging one holds up no short one."""

    _is_open = True

    def __init__(self, model: MoonViT3D, *, decoder: str, workers: int | None) -> None:
        super().__init__(model, [], decoder=decoder, workers=workers)
        self._turns: list[_Turn] = []  # first come, first served; a semaphore would go back to whoever released it

    def submit(self, job: Job) -> threading.Thread | None:
        """Gives the thread that may read the job's media until it ends, or None once the batcher is stopped."""
        with self._changed:
            if not self._is_open:
                return None
            lane = _Lane(job)
            thread = self._start_thread(lambda: self._fill(lane))
            self._lanes.append(lane)  # only now, since a lane whose thread could not start would never finish
            return thread

    def _next_lane(self) -> _Lane | None:
        """Events without work for the model go first, so that a finished job does not wait for another batch."""
        ready = [lane for lane in self._lanes if lane.items]
        return min(ready, key=lambda lane: (lane.items[0].room > 0, lane.last_taken), default=None)

    def _patience(self, began: float) -> float:
        return began + _PATIENCE_SECONDS - time.monotonic()

    def _backlog(self, lane: _Lane) -> int:
        return lane.buffered

    def _decode(self, lane: _Lane) -> Generator[Event, None, None]:
        turn = _Turn(was_slow=False)
        with closing(super()._decode(lane)) as events:
            while True:
                with self._changed:
                    self._turns.append(turn)
                    while not (lane.cancellation.is_cancelled or self._is_due(turn)):
                        self._changed.wait(_SLOW_TURN_SECONDS / 2)
                    turn.began = time.monotonic()
                event = Finished() if lane.cancellation.is_cancelled else next(events)
                with self._changed:
                    self._turns.remove(turn)
                turn = _Turn(was_slow=turn.seconds > _SLOW_TURN_SECONDS)
                yield event

    def _is_due(self, turn: _Turn) -> bool:
        return turn in islice((each for each in self._turns if each.holds_up(turn)), self._workers)
