"""All that is kept about one model's prompts, and the study of one of them."""

from time import monotonic

from policies.jobs import Booking
from policies.keys import TOKEN_BYTES, TokenPrompt
from policies.misses.ledger import Ledger, Look
from policies.misses.memory import Memory
from policies.misses.overlap import LEAST_LOSS
from policies.misses.prefixes import Prefixes
from policies.target import Target
from router.insight.bodies import change_between, reply_between


class Books:
    def __init__(self, max_bytes: int, *, show_text: bool) -> None:
        self.ledger = Ledger(monotonic())
        self.memory = Memory(max_bytes)
        self.prefixes = Prefixes()
        self._show_text = show_text

    def study(self, look: Look, booking: Booking, body: bytes, targets: list[Target], weight: float) -> None:
        """Complete `look`. The request stands for `weight` of its kind."""
        prompt, tenant, block_size = booking.job.prompt, booking.job.tenant, booking.target.cache.block_size
        assert isinstance(prompt, TokenPrompt)
        likeness = self.memory.meet(prompt, block_size, tenant, body, booking.sent)
        changed = likeness.changed
        if prefix := self.prefixes.count(prompt, block_size, likeness.blocks, tenant, weight):
            prefix.find_holders(targets, booking.sent)
        if changed or prefix:
            change = change_between(likeness.earlier_body, body, likeness.parted)
            look.change = change if self._show_text else change._replace(before="", after="")
            forked = abs(likeness.parted - likeness.blocks) < block_size
            if prefix and forked and change.where != "template" and change.kind != "unknown":
                prefix.where, prefix.text = change.where, look.change.after or None
        if likeness.lost_reply * TOKEN_BYTES >= LEAST_LOSS:
            look.change, share = reply_between(likeness.earlier_body, body)
            changed = min(likeness.lost_reply, int(share * (prompt.length - likeness.exactly)))
        look.likeness = likeness._replace(changed=changed, earlier_body=b"")

    def tick(self, elapsed: float, now: float) -> None:
        self.ledger.settle(now)
        self.memory.expire(now)
        self.prefixes.fade(elapsed)
