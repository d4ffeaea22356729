"""A tenant: its cache, its priority and its rate limits."""

from dataclasses import dataclass

from router.prompts.call import Salting


@dataclass(slots=True)
class Bucket:
    """A token bucket. Each router keeps an equal part of it."""

    per_second: float
    burst: float
    spent: float = 0.0
    at: float = 0.0

    def wait(self, routers: int, now: float) -> float:
        """It may go into debt, so that a request larger than the burst is slowed, not barred."""
        rate = self.per_second / routers
        self.spent, self.at = max(0.0, self.spent - (now - self.at) * rate), now
        return max(0.0, (self.spent + 1 - max(1.0, self.burst / routers)) / rate)


@dataclass(slots=True)
class Tenant:
    name: str = ""
    salting: Salting | None = None
    priority: int = 0
    best_priority: int = 0
    requests: Bucket | None = None
    prompt_tokens: Bucket | None = None

    @property
    def limited(self) -> bool:
        return self.requests is not None or self.prompt_tokens is not None

    def priority_of(self, asked: int | None) -> int:
        return self.priority if asked is None else max(asked, self.best_priority)

    def charge(self, tokens: int, routers: int, now: float) -> float:
        """Count a request and return 0, or return the seconds until it would be allowed."""
        costs = [
            (bucket, cost) for bucket, cost in ((self.requests, 1), (self.prompt_tokens, tokens)) if bucket
        ]
        if wait := max(bucket.wait(routers, now) for bucket, _ in costs):
            return wait
        for bucket, cost in costs:
            bucket.spent += cost
        return 0.0
