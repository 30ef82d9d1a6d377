"""What the search server tells Prometheus."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector


class Metrics:
    def __init__(self) -> None:
        self.registry = own = CollectorRegistry()
        ProcessCollector(registry=own)
        self._queries = Counter("retriever_queries", "Queries, by how they were answered.", ["source"], registry=own)
        self.busy = Counter("retriever_busy", "Requests refused because the queue was full.", registry=own)
        self.waiting = Gauge("retriever_waiting_queries", "Queries in the queue or being searched.", registry=own)
        self.request_seconds = Histogram("retriever_request_seconds", "Time to answer a request.", registry=own)
        self.batch_seconds = Histogram("retriever_batch_seconds", "Time to encode and search a batch.", registry=own)
        sizes = [2**power for power in range(8)]
        self.batch_size = Histogram("retriever_batch_size", "Queries in a batch.", buckets=sizes, registry=own)

    def count_queries(self, **counts: int) -> None:
        for source, count in counts.items():
            self._queries.labels(source).inc(count)
