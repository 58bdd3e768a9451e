"""What `/metrics` reports."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter(
            "moonvit3d_requests", "Requests that ended. 499: the client left.", ["route", "status"], registry=registry
        )
        self.seconds = Histogram(
            "moonvit3d_request_seconds", "Time of successful requests.", ["route"], buckets=_SECONDS, registry=registry
        )
        self.active = Gauge("moonvit3d_active_requests", "Requests running or waiting.", registry=registry)
        self.groups = Counter("moonvit3d_groups", "Groups encoded.", registry=registry)
        self.batches = Counter("moonvit3d_batches", "Batches that the tower ran.", registry=registry)
        self.cache_hits = Counter("moonvit3d_cache_hits", "Chat media found in the cache.", registry=registry)
        self.cache_bytes = Gauge("moonvit3d_cache_bytes", "The size of that cache.", registry=registry)
