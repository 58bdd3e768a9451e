"""Decodes jobs on threads, a bounded step ahead of the model, and packs their groups into batches."""

import atexit
import math
import threading
import time
from collections import deque
from collections.abc import Iterable, Sized
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from contextvars import copy_context
from dataclasses import dataclass, field
from itertools import islice
from os import PathLike

from moonvit3d.config import MoonViT3DConfig
from moonvit3d.inference.jobs import Batch, Event, Finished, Job, Started, decode, patch_count
from moonvit3d.media import Cancellation
from moonvit3d.media.pool import pool

DEADLINE_SECONDS = 0.005  # how long a batch with room waits for a job that may yet come
_BATCHES_AHEAD = 2
_SLOW_TURN_SECONDS, _STUCK_TURN_SECONDS = 0.3, 3
_STOP_TIMEOUT_SECONDS = 5  # a thread that is waiting for a camera cannot be interrupted; it ends with its next frame


@dataclass(eq=False)
class _Lane:
    """A job whose events have not all left."""

    job: Job
    events: deque[tuple[Event, int]] = field(default_factory=deque)  # each with the room that it takes in a batch
    buffered: int = 0
    is_decoding: bool = True
    cancellation: Cancellation = field(default_factory=Cancellation)
    turn_began: float = math.inf
    was_slow: bool = False  # in its last turn

    @property
    def is_cancelled(self) -> bool:
        return self.cancellation.is_cancelled

    @property
    def turn_seconds(self) -> float:
        return time.monotonic() - self.turn_began

    def holds_up(self, other: "_Lane") -> bool:
        """A quick job waits for no slow one, and no job waits for one that may be hanging."""
        if other.was_slow:
            return self.turn_seconds < _STUCK_TURN_SECONDS
        return not self.was_slow and self.turn_seconds < _SLOW_TURN_SECONDS


class Batcher:
    """Any thread may submit and cancel, and one takes the batches. It holds no model.

    A batch holds `capacity` patches, or one larger group. With `in_order`, jobs leave in the order they came, and the
    batches depend neither on timing nor on how many `workers` decode. Otherwise jobs take turns, so that neither a long
    one nor one that hangs holds up a short one.
    """

    def __init__(self, config: MoonViT3DConfig, capacity: int, *, decoder: str, workers: int, in_order: bool) -> None:
        self._config, self._capacity, self._decoder = config, capacity, decoder
        self._workers, self._in_order = workers, in_order
        pool.size = max(pool.size, workers)  # so that no worker waits for another's decoder process
        self._resizing = ThreadPoolExecutor(workers, "moonvit3d-resize") if workers > 1 else None
        self._changed = threading.Condition()  # guards everything below
        self._lanes: list[_Lane] = []
        self._turns: list[_Lane] = []  # decoding an event, or waiting to
        self._threads: list[threading.Thread] = []
        self._batch: Batch = []
        self._filled, self._deadline = 0, 0.0
        self._is_open, self._is_stopped, self._more_is_certain = True, False, False
        self._feed_error: BaseException | None = None
        atexit.register(self.stop)  # a decoder that is still running would crash the interpreter as it shuts down

    def submit(self, job: Job) -> threading.Thread | None:
        """Gives the thread that may read the job's media until it ends, or None once the batcher is stopped.

        Each job has its own, since a caller's iterable of frames may be tied to one thread.
        """
        with self._changed:
            if self._is_stopped:
                return None
            lane, run = _Lane(job), copy_context().run  # with the caller's isolation and limit on pixels
            thread = threading.Thread(target=run, args=(self._decode, lane), name="moonvit3d-decode", daemon=True)
            thread.start()  # first, since a lane whose thread could not start would never finish
            self._lanes.append(lane)
            self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
            return thread

    def submit_all(self, jobs: Iterable[Job]) -> None:
        """Submit each job once there is room for it, and then close. It returns at once."""
        self._more_is_certain = isinstance(jobs, Sized)
        threading.Thread(target=copy_context().run, args=(self._feed, jobs), name="moonvit3d-feed", daemon=True).start()

    def cancel(self, job: Job) -> None:
        """Stop decoding a job, and drop those of its events that have not left."""
        with self._changed:
            for lane in self._lanes:
                if lane.job is job:
                    lane.cancellation.cancel()
            self._lanes = [lane for lane in self._lanes if not lane.is_cancelled]
            self._batch = [entry for entry in self._batch if entry[0] is not job]
            self._filled = self._filled if self._batch else 0
            self._changed.notify_all()

    def close(self) -> None:
        """Take no more jobs. Those that were submitted still leave."""
        with self._changed:
            self._is_open = False
            self._changed.notify_all()

    def stop(self) -> None:
        """Cancel every job, and wait for the threads."""
        atexit.unregister(self.stop)
        with self._changed:
            self._is_stopped = True
            for lane in self._lanes:
                self.cancel(lane.job)
            self.close()
        give_up = time.monotonic() + _STOP_TIMEOUT_SECONDS
        for thread in self._threads:
            if thread is not threading.current_thread():  # the garbage collector can run this on any thread
                thread.join(max(0, give_up - time.monotonic()))
        if self._resizing:
            self._resizing.shutdown(wait=False)

    def next_batch(self, wait: bool = True) -> Batch | None:
        """The next batch; an empty one if none is ready and `wait` is off; None once closed and drained."""
        with self._changed:
            while not self._fill():
                if not (self._is_open or self._lanes or self._batch):
                    if self._feed_error:
                        raise self._feed_error
                    return None
                patience = self._patience()
                if patience is not None and patience <= 0:
                    break
                if not wait:
                    return []
                self._changed.wait(patience)
            batch, self._batch, self._filled = self._batch, [], 0
            return batch

    def _fill(self) -> bool:
        """Moves ready events into the batch. True if it should leave: it has no room, or nothing for the model."""
        while lane := self._next_lane():
            event, room = lane.events[0]
            if self._filled and self._filled + room > self._capacity:
                return True
            lane.events.popleft()
            lane.buffered -= self._memory_share(room)
            if isinstance(event, Finished) or (room and not self._in_order):
                self._lanes.remove(lane)
                self._lanes += [] if isinstance(event, Finished) else [lane]  # its next turn comes after the others'
            self._changed.notify_all()

            self._batch.append((lane.job, event))
            if room and not self._filled:
                self._deadline = time.monotonic() + DEADLINE_SECONDS
            self._filled += room
            if not self._filled or self._filled + room > self._capacity:  # another like it would not fit
                return True
        return False

    def _next_lane(self) -> _Lane | None:
        """What is no work for the model goes first, so that a finished job does not wait for another batch."""
        ready = [lane for lane in (self._lanes[:1] if self._in_order else self._lanes) if lane.events]
        return min(ready, key=lambda lane: lane.events[0][1] > 0, default=None)

    def _patience(self) -> float | None:
        """How much longer a batch with room may wait for more. None: until something changes."""
        if not self._batch:
            return None
        if not (self._is_open or self._lanes):
            return 0
        if self._in_order and (self._lanes or self._more_is_certain):
            return None
        return self._deadline - time.monotonic()

    def _memory_share(self, room: int) -> int:
        return max(room, self._capacity // 1024, 1)  # events without patches must not pile up either

    def _has_room(self, lane: _Lane | None) -> bool:
        """Whether a job, or with None a new one, may decode further. In order, what is before it counts too."""
        counted = self._lanes if lane is None else [lane]
        if lane and self._in_order:
            counted = self._lanes[: self._lanes.index(lane) + 1]
        return sum(each.buffered for each in counted) < _BATCHES_AHEAD * self._capacity

    def _wait_for_turn(self, lane: _Lane) -> bool:
        """False if the job is cancelled. First come, first served: a semaphore goes back to whoever released it."""
        with self._changed:
            self._turns.append(lane)
            while not (lane.is_cancelled or self._has_turn(lane)):
                self._changed.wait(_SLOW_TURN_SECONDS / 2)
            lane.turn_began = time.monotonic()
            if lane.is_cancelled:
                self._turns.remove(lane)
                self._changed.notify_all()
            return not lane.is_cancelled

    def _has_turn(self, lane: _Lane) -> bool:
        counted = (each for each in self._turns if self._in_order or each.holds_up(lane))
        return lane in islice(counted, self._workers)

    def _decode(self, lane: _Lane) -> None:
        lane.cancellation.watch()
        at_once = lane.job.at_once
        with closing(decode(lane.job, self._config, self._decoder, self._resizing)) as events:
            while lane.is_decoding and self._wait_for_turn(lane):
                event = next(events)
                at_once |= isinstance(event, Started) and event.is_live
                room = self._capacity if at_once and patch_count(event) else patch_count(event)
                with self._changed:
                    self._turns.remove(lane)
                    lane.was_slow, lane.turn_began = lane.turn_seconds > _SLOW_TURN_SECONDS, math.inf
                    lane.events.append((event, room))
                    lane.buffered += self._memory_share(room)
                    lane.is_decoding = not isinstance(event, Finished)
                    self._changed.notify_all()
                    self._changed.wait_for(lambda: lane.is_cancelled or not lane.is_decoding or self._has_room(lane))

    def _feed(self, jobs: Iterable[Job]) -> None:
        try:
            for job in jobs:
                with self._changed:
                    while not (self._is_stopped or self._can_start(job)):
                        self._changed.wait()
                    if self._is_stopped:
                        return
                    self.submit(job)
        except BaseException as error:
            self._feed_error = error
        finally:
            self.close()

    def _can_start(self, job: Job) -> bool:
        decoding = [lane.job.media for lane in self._lanes if lane.is_decoding]
        # An open file or reader that is in a list twice has one position.
        is_busy = not isinstance(job.media, str | bytes | PathLike) and any(each is job.media for each in decoding)
        return len(decoding) < self._workers and self._has_room(None) and not is_busy
