"""How long replies are. No router knows that of a request until it has ended."""

from itertools import accumulate

BUCKET_BITS = 3
BUCKETS = 512
LONGEST = (BUCKETS << BUCKET_BITS) - 1
GUESS_TOKENS = 256
GUESS_WEIGHT = 8
MEMORY = 2000


class Replies:
    def __init__(self) -> None:
        fall = 1 - (1 << BUCKET_BITS) / GUESS_TOKENS
        self._counts = [GUESS_WEIGHT * (1 - fall) * fall**bucket for bucket in range(BUCKETS)]
        self._seen = self._next_summary = 0
        self.mean = float(GUESS_TOKENS)
        self.longer: list[float] = []
        """At `tokens >> BUCKET_BITS`, the share of replies that are at least so long."""
        self._summarize()

    def expected(self, most: int | None) -> float:
        return most if most and most < self.mean else self.mean

    def left(self, tokens: int) -> float:
        """What to expect of a reply beyond the tokens that it has. Long ones tend to go on."""
        return self._left[min(tokens, LONGEST) >> BUCKET_BITS]

    def add(self, tokens: int) -> None:
        self._counts[min(tokens, LONGEST) >> BUCKET_BITS] += 1
        self._seen += 1
        if self._seen >= self._next_summary:
            self._summarize()

    def _summarize(self) -> None:
        self._next_summary = self._seen + min(256, 4 + self._seen // 2)
        total = sum(self._counts)
        # A little is left over at the end, so that no reply is ever longer than was thought possible.
        self.longer = [count / total for count in accumulate(reversed(self._counts), initial=1e-3)][:0:-1]
        self.mean = (sum(self.longer) - 0.5) * (1 << BUCKET_BITS)
        beyond = reversed(list(accumulate(reversed(self.longer))))
        left = (
            (rest / share - 0.5) * (1 << BUCKET_BITS) for rest, share in zip(beyond, self.longer, strict=True)
        )
        self._left = list(accumulate(left, max))
        if total > MEMORY:
            self._counts = [count / 2 for count in self._counts]
