"""What the search server tells Prometheus."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._queries = Counter(
            "retriever_queries", "Queries, by how they were answered.", ["source"], registry=registry
        )
        self.busy = Counter("retriever_busy", "Requests refused because the queue was full.", registry=registry)
        self.waiting = Gauge("retriever_waiting_queries", "Queries in the queue or being searched.", registry=registry)
        self.request_seconds = Histogram("retriever_request_seconds", "Time to answer a request.", registry=registry)
        self.batch_seconds = Histogram(
            "retriever_batch_seconds", "Time to encode and search a batch.", registry=registry
        )
        sizes = [2**power for power in range(8)]
        self.batch_size = Histogram("retriever_batch_size", "Queries in a batch.", buckets=sizes, registry=registry)

    def count_queries(self, **counts: int) -> None:
        for source, count in counts.items():
            self._queries.labels(source).inc(count)
