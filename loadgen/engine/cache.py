"""What an engine's sequences hit, take and leave behind, on the GPU and in the tiers below it.

On a hybrid model a hit needs the attention blocks and a recurrent state at the same boundary. A state
exists only where a step ended, so prompts are cut to end steps where a state is worth keeping.
"""

from typing import NamedTuple

from loadgen.engine.blocks import BlockPool, CacheEvent, Lease
from loadgen.engine.profile import Profile
from loadgen.engine.sequence import Phase, Sequence
from policies.index.updates import Tier


class Hit(NamedTuple):
    """In blocks."""

    gpu: int
    total: int
    junction: int
    fetch_seconds: float


class Cache:
    def __init__(self, profile: Profile, log: list[CacheEvent] | None) -> None:
        self.block_size = profile.block_size
        self.gpu = BlockPool(Tier.GPU, profile.blocks, profile.state_blocks, log)
        tiers = (
            (Tier.HOST, profile.host_cache, profile.timing.host_token),
            (Tier.DISK, profile.disk_cache, profile.timing.disk_token),
        )
        self.lower = [
            (BlockPool(tier, blocks, profile.state_blocks, log), seconds * profile.block_size)
            for tier, multiple, seconds in tiers
            if (blocks := int(profile.blocks * multiple)) > profile.state_blocks
        ]
        """Each tier, with the seconds that it takes to fetch a block from it."""
        self._state_blocks = profile.state_blocks
        self._every_state = profile.states == "chunk_ends"
        self._wide_blocks = profile.block_size > profile.token_budget
        self._tips: dict[int, int | None] = {}
        """The last state of each conversation, and the state that it grew from."""
        self._extended: set[int] = set()

    def look_up(self, sequence: Sequence) -> Hit:
        # The last token is always computed, for its logits.
        keys, limit = sequence.keys, (sequence.length - 1) // self.block_size
        shared = gpu = self.gpu.match(keys, limit)
        if self._state_blocks:
            gpu = self.gpu.last_state(keys, shared)
        total, seconds = gpu, 0.0
        for pool, per_block in self.lower:
            reach = pool.match(keys, limit)
            reach = pool.last_state(keys, reach, total) if self._state_blocks else max(reach, total)
            seconds += (reach - total) * per_block
            total = reach
        return Hit(gpu, total, shared if shared > total else 0, seconds)

    def fits(self, sequence: Sequence, hit: Hit) -> bool:
        """Whether there is room for the whole prompt now. The room is not reserved."""
        needed = -(-sequence.length // self.block_size) - hit.gpu
        needed += self._state_blocks * (1 + (hit.total > hit.gpu))
        spare = self.gpu.available - needed
        return spare >= 0 and (
            spare >= hit.gpu + self._state_blocks or spare >= self.gpu.idle_among(sequence.keys, hit.gpu)
        )

    def admit(self, sequence: Sequence, hit: Hit) -> None:
        self.gpu.hold(sequence.lease, sequence.keys, hit.gpu)
        sequence.stored, sequence.allocated = hit.gpu, hit.total
        sequence.computed = hit.total * self.block_size
        sequence.junction, sequence.resumed_from, sequence.tip = hit.junction, hit.total, 0
        if hit.total > hit.gpu:
            sequence.state_slots = int(self._state_blocks > 0)
            self.gpu.allocate(hit.total - hit.gpu + self._state_blocks)
            self._write_through(sequence, hit.total, state=True)
        elif hit.gpu and self._state_blocks:
            self.gpu.hold_state(sequence.state, sequence.keys[hit.gpu - 1])

    def fetched(self, sequence: Sequence) -> None:
        if sequence.state_slots:
            self._keep_state(sequence, sequence.allocated)
        self._store(sequence, sequence.allocated)

    def chunk_end(self, sequence: Sequence, start: int, junction: int, budget: int) -> int:
        """How far a step can take a prompt from token `start`."""
        end = min(start + budget, sequence.length)
        if not self._state_blocks:
            return end
        size = self.block_size
        if end < sequence.length and (end // size * size > start or not self._wide_blocks):
            end = max(start, end // size * size)
        realign = -(-start // size) * size
        for stop in (realign, junction * size, self._last_boundary(sequence) * size):
            if start < stop < end:
                end = stop
        return end

    def extend(self, sequence: Sequence, end: int) -> bool:
        """Allocate and cache for a step that takes the prompt to token `end`, if there is room."""
        whole, rest = divmod(end, self.block_size)
        blocks = whole + (rest > 0)
        new_state = self._state_blocks > 0 and (blocks > sequence.allocated or not sequence.state_slots)
        needed = blocks - sequence.allocated + (self._state_blocks if new_state else 0)
        if needed > self.gpu.available:
            return False
        self.gpu.allocate(needed)
        sequence.allocated = blocks
        kept = False
        if self._state_blocks:
            sequence.state_slots += new_state
            sequence.state, sequence.spent_state = sequence.spent_state, sequence.state
            kept = not rest and (
                self._every_state
                or end == sequence.prompt_tokens
                or whole in (sequence.junction, (sequence.prompt_tokens - 1) // self.block_size)
            )
            if kept:
                self._keep_state(sequence, whole)
        self._store(sequence, whole)
        if self.lower and (kept or end == sequence.length):
            self._write_through(sequence, min(whole, sequence.prompt_tokens // self.block_size), state=kept)
        return True

    def step_done(self, sequence: Sequence) -> None:
        """Let go of the state that a prompt chunk started from, and take those that decoding needs."""
        if not self._state_blocks:
            return
        self.gpu.release(sequence.spent_state)
        if sequence.phase is Phase.DECODE:
            self.gpu.release(sequence.state)
            wanted = self.decode_states(sequence, sequence.allocated)
        else:
            wanted = int(not sequence.state.runs)
        more = min(wanted - sequence.state_slots, self.gpu.available // self._state_blocks)
        (self.gpu.allocate if more > 0 else self.gpu.give_back)(abs(more) * self._state_blocks)
        sequence.state_slots += more

    def decode_states(self, sequence: Sequence, blocks: int) -> int:
        """Once decoding has filled a block, the state at its end is held beside the running one."""
        return 1 + (blocks > sequence.prompt_tokens // self.block_size + 1) if self._state_blocks else 0

    def _store_generated(self, sequence: Sequence, computed: int) -> None:
        """Cache the blocks that decoding has filled."""
        whole = min(computed // self.block_size, sequence.allocated)
        if self._state_blocks and self._every_state:
            for blocks in range(sequence.stored + 1, whole + 1):
                self._leave_state(sequence, blocks)
        self._store(sequence, whole)

    def release(self, sequence: Sequence, computed: int, *, finished: bool) -> None:
        self.gpu.give_back(sequence.state_slots * self._state_blocks)
        sequence.state_slots = 0
        self._store_generated(sequence, computed)
        self.gpu.give_back(sequence.allocated - sequence.stored)
        if self._state_blocks:
            self.gpu.release(sequence.spent_state)
            self.gpu.release(sequence.state)
            if not self._every_state:
                had = max(sequence.prompt_tokens // self.block_size, sequence.tip, sequence.resumed_from)
                if computed // self.block_size > had:
                    self._leave_state(sequence, computed // self.block_size)
                if finished:
                    self._supersede(sequence)
        self.gpu.release(sequence.lease)
        sequence.allocated = sequence.stored = 0

    def _last_boundary(self, sequence: Sequence) -> int:
        """In blocks. vLLM 0.36 stops where the same prompt could hit, and 0.26 at its last boundary."""
        return (sequence.length - (not self._every_state)) // self.block_size

    def _store(self, sequence: Sequence, blocks: int) -> None:
        if blocks > sequence.stored:
            self.gpu.store(sequence.lease, sequence.keys, sequence.stored, blocks, sequence)
            sequence.stored = blocks

    def _keep_state(self, sequence: Sequence, blocks: int) -> None:
        self.gpu.store_state(sequence.state, sequence.keys, sequence.stored, blocks, sequence)
        sequence.state_slots -= 1
        sequence.tip = blocks

    def _leave_state(self, sequence: Sequence, blocks: int) -> None:
        if self.gpu.available >= self._state_blocks:
            lease = Lease()
            self.gpu.allocate(self._state_blocks)
            self.gpu.store_state(lease, sequence.keys, blocks - 1, blocks, sequence)
            self.gpu.release(lease)
            sequence.tip = blocks

    def _supersede(self, sequence: Sequence) -> None:
        """A conversation keeps its last two states, and older ones go first. A fork is left to the LRU."""
        keys, tips = sequence.keys, self._tips
        if sequence.junction:
            tips.pop(keys[sequence.junction - 1], None)
        if sequence.tip in (0, sequence.resumed_from, sequence.junction):
            return
        hit = keys[sequence.resumed_from - 1] if sequence.resumed_from else None
        if hit is not None and hit in self._extended:
            self._extended.remove(hit)
            tips.pop(hit, None)
        if hit is None or hit not in tips:
            hit = None
        else:
            self._extended.add(hit)
            if (stale := tips[hit]) is not None and stale in tips:
                del tips[stale]
                self._extended.discard(stale)
                self.gpu.demote_state(stale)
        tips[keys[sequence.tip - 1]] = hit
        self._extended.discard(keys[sequence.tip - 1])
        if len(tips) > self.gpu.capacity:
            self._tips = {key: grew_from for key, grew_from in tips.items() if self.gpu.has_state(key)}
            self._extended &= self._tips.keys()

    def _write_through(self, sequence: Sequence, blocks: int, *, state: bool) -> None:
        """Copy the prompt's first blocks to each lower tier, or renew them there."""
        keys = sequence.keys
        for pool, _ in self.lower:
            count = min(blocks, pool.capacity - self._state_blocks)
            lease, state_lease, held = Lease(), Lease(), pool.match(keys, count)
            pool.hold(lease, keys, held)
            if state and self._state_blocks and count == blocks > 0:
                if pool.has_state(keys[count - 1]):
                    pool.hold_state(state_lease, keys[count - 1])
                else:
                    pool.allocate(self._state_blocks)
                    pool.store_state(state_lease, keys, count - 1, count, sequence)
            if count > held:
                pool.allocate(count - held)
                pool.store(lease, keys, held, count, sequence)
            pool.release(state_lease)
            pool.release(lease)
