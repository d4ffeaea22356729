"""How long a pool's engines take to prefill, fetch and decode.

One model is learned for the whole pool, and each target has a pace against it. A pace counts only once
it is clearly off, so like replicas cost exactly the same and noise never decides between them.
"""

from math import inf

from policies.jobs import Booking
from policies.learning.fit import Fit
from policies.target import Target

SAMPLE_SECS = 0.05
"""Once settled, a model takes one sample in this time at most, which bounds the cost of learning."""
SETTLED = 32
STRETCH_TOKENS = 8
"""The fewest tokens that a decode step is timed over."""
CLEAN, CROWDED, BLIND = 0.15, 0.4, 0.6
"""Noise in a sample: alone on its engine, among other prefills, and from a reply that was not streamed."""
LEAST_TOKEN_SECS = 2e-6
PROOFS = 3
STREAMS_TELL_SECS = 60.0
FEW_SEQUENCES = 3
SLOWEST_STEP = 0.06
TOKENS_PER_STEP, USUAL_DEPTH = 210, 8192
"""A GPU prefills about so many tokens, so deep in a prompt, in the time of one read of the weights."""


class Speeds:
    def __init__(self) -> None:
        # The first guess is a mid-sized model on a data-centre GPU.
        self._prefill = Fit((0.03, 5e-5, 1e-9, 3e-6, 3e-5), (1.0, 0.5, 0.7, 1.0, 1.5), together=3)
        self._decode = Fit((0.01, 5e-5, 3e-8), (0.3, 1.0, 0.7), together=3)
        self._prefill_at = self._decode_at = self._streamed_at = -inf
        self._fetched = (False, False)
        """Whether a fetch from the host tier, and one from disk, has been timed."""
        self._usual = self._empty = 0.0
        self._proofs = 0
        self.leeway = 0.0
        """The backlog that a target may have until it is proven that prompts queue behind each other.

        A server that is merely slow to answer looks like one that prefills slowly, until it is sent more.
        """
        self.known = False
        """Whether anything has been measured."""
        self._publish()

    def _publish(self) -> None:
        self.latency, token, self.pair, self.host_token, self.disk_token = self._prefill.weights
        """Seconds: for any prompt; per new token; per pair of a new and an old token; per token fetched."""
        self.token = max(token, LEAST_TOKEN_SECS)
        self.step, self.sequence, self.context = self._decode.weights
        """Seconds of a decode step: for any batch; per sequence; per token of context."""
        by_prefill = TOKENS_PER_STEP * (self.token + self.pair * USUAL_DEPTH)
        if self._decode.samples or not self._prefill.samples:
            self.empty_step = self._empty or min(self.step, max(by_prefill, 0.6 * self.step))
        else:  # no reply has been long enough to time
            self.empty_step = min(max(by_prefill, 0.6 * self.step), SLOWEST_STEP)
        """`step` again, but steady: a busy engine shows too little of which part of a step is fixed."""

    def work(self, target: Target, tokens: int, cached: int) -> float:
        """The compute that `tokens` new tokens take after `cached` ones."""
        return tokens * (self.token + self.pair * (cached + tokens / 2)) * target.prefill_pace.factor

    def fetch(self, target: Target, host: int, disk: int) -> float:
        return (host * self.host_token + disk * self.disk_token) * target.fetch_pace.factor

    def step_secs(self, target: Target) -> float:
        """A decode step of what the target has in flight, with no prefill in it."""
        seconds = self.step + self.sequence * target.sequences + self.context * target.context
        return seconds * target.decode_pace.factor

    def prefilled(self, booking: Booking, previous: float, now: float) -> None:
        """Take a first output. `previous` is when the one before it came from that target."""
        target, match = booking.target, booking.match
        self._streamed_at = now
        if booking.squeezed or not booking.job.prompt.length or now <= booking.sent:
            return
        if now - self._prefill_at < SAMPLE_SECS and self._prefill.samples > SETTLED:
            return
        self._prefill_at = now
        seconds, ahead = now - booking.sent, booking.ahead or 0.0
        if self._proofs < PROOFS:
            self._test_queueing(booking, seconds)
        elif booking.ahead is not None:
            # Timing from the previous output owes nothing to our own estimates, so errors cannot feed back.
            if previous <= booking.sent or now - previous < self.step:
                return
            seconds, ahead = now - previous, 0.0
        amounts = _prefill_amounts(booking, ahead)
        if self._prefill.samples and not ahead:
            expected = self._prefill.predict(amounts)
            fetching = 2 * (match.host * self.host_token + match.disk * self.disk_token) > expected
            (target.fetch_pace if fetching else target.prefill_pace).learn(seconds / expected)
        crowded = booking.ahead is not None or target.prefilling or target.foreign
        self._prefill.learn(amounts, seconds, CROWDED if crowded else CLEAN)
        self._fetched = (self._fetched[0] or match.host > 0, self._fetched[1] or match.disk > 0)
        self.known = True
        self._publish()

    def _test_queueing(self, booking: Booking, seconds: float) -> None:
        backlog = booking.due - booking.work - booking.sent
        if booking.ahead is None:
            self._usual += (seconds - self._usual) * (0.2 if self._usual else 1)
        elif backlog > 2 * self._usual and seconds > 0.7 * backlog:
            self._proofs += 1
        self.leeway = 3 * self._usual if self._proofs < PROOFS else 0.0

    def time_steps(self, target: Target, now: float) -> None:
        """Learn from the target's stretch of pure decoding, if it has lasted long enough."""
        witness = target.witness
        if witness is None or (tokens := witness.output_tokens - target.witness_tokens) < STRETCH_TOKENS:
            return
        step = (now - target.witness_since) / tokens
        target.witness_since, target.witness_tokens = now, witness.output_tokens
        if step <= 0 or (now - self._decode_at < SAMPLE_SECS and self._decode.samples > SETTLED):
            return
        self._decode_at = now
        amounts = (1, target.sequences, target.context)
        if self._decode.samples:
            target.decode_pace.learn(step / self._decode.predict(amounts))
        self._decode.learn(amounts, step, (CROWDED if target.foreign else CLEAN) + 1 / tokens)
        if target.sequences <= FEW_SEQUENCES:
            empty = step * self._decode.weights[0] / self._decode.predict(amounts)
            ratio = min(max(empty / (self._empty or empty), 0.1), 1.5)
            self._empty = (self._empty or empty) * ratio**0.2
        self._publish()

    def served_whole(self, booking: Booking, now: float) -> None:
        """A reply that was not streamed tells only its total time. It is used while no stream tells more."""
        target, tokens = booking.target, booking.output_tokens // booking.job.sequences
        if booking.squeezed or not (tokens and booking.job.prompt.length) or now <= booking.sent:
            return
        if now - self._streamed_at < STREAMS_TELL_SECS:
            return
        if now - self._prefill_at < SAMPLE_SECS and self._prefill.samples > SETTLED:
            return
        self._prefill_at = now
        prompt, batch = _prefill_amounts(booking, booking.ahead or 0.0), (1, target.sequences, target.context)
        prefill, step = self._prefill.predict(prompt), self._decode.predict(batch)
        # Prompts that came after it took their time out of its decoding.
        prefills, decoding = prefill + target.worked - booking.worked, max(tokens - 1, 1) * step
        ratio, share = (now - booking.sent) / (prefills + decoding), prefills / (prefills + decoding)
        if self._prefill.samples:
            target.prefill_pace.learn(ratio)
            target.decode_pace.learn(ratio)
            # Either part may be to blame for all of the error, and the larger part is the surer witness.
            self._prefill.learn(prompt, prefill * ratio ** (1 / max(share, 0.2)), CROWDED / share)
            ratio *= (prefills + decoding) / (prefills * self._prefill.predict(prompt) / prefill + decoding)
            self._decode.learn(
                batch, step * ratio ** (1 / max(1 - share, 0.2)), CROWDED / max(1 - share, 0.01)
            )
        else:
            self._prefill.learn(prompt, prefill * ratio, BLIND)
            self._decode.learn(batch, step * ratio, BLIND)
        self.known = True
        self._publish()

    def describe(self, target: Target) -> dict[str, float]:
        """For an operator."""
        token = self.token * target.prefill_pace.factor
        slower = (self._fetched[0] and self.fetch(target, 1, 0) > token) or (
            self._fetched[1] and self.fetch(target, 0, 1) > token
        )
        return {
            "prefill_tokens_per_sec": 1 / token,
            "decode_tokens_per_sec": 1 / (self.step * target.decode_pace.factor),
            "host_tokens_per_sec": 1 / self.fetch(target, 1, 0),
            "disk_tokens_per_sec": 1 / self.fetch(target, 0, 1),
            "fetch_is_slower": float(slower),
        }


def _prefill_amounts(booking: Booking, ahead: float) -> tuple[float, ...]:
    match, new = booking.match, booking.new_tokens
    pairs = (new - booking.job.extra_tokens) * (match.cached + booking.job.prompt.length) / 2
    return 1, new + ahead, pairs, match.host, match.disk
