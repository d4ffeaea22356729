"""Checks of what the router knows: the engine's tokens, its events, and the index made of them."""

from collections.abc import Iterator

from policies.index.trust import Cause
from router.doctor.findings import Finding, fault, ok, skipped, warning
from router.doctor.probes import Probe
from router.doctor.samples import TEXT
from router.fleet.membership import Fleet

_NAME_THE_TOKENIZER = "Give the router --tokenizer with the hub name or folder that this replica loads."
_NAME_THE_TEMPLATE = (
    "Give the router the replica's --chat-template, --chat-template-content-format and "
    "--default-chat-template-kwargs, and the same revision of its tokenizer."
)
_TURN_EVENTS_ON = (
    'Start it with `kvroute-replica serve`, or give vLLM --kv-events-config \'{"enable_kv_cache_events":true,'
    '"publisher":"zmq","endpoint":"tcp://*:5557","replay_endpoint":"tcp://*:5558"}\'. '
    "Events carry prompts, so open those ports to the router alone. "
    "If it has that, and is an older vLLM or uses ipc:// on another machine, "
    "give the router --kv-event-source URL=ENDPOINT or run a publisher beside it."
)
_RESTORE_TRUST = {
    Cause.WRONG_TOKENS: f"{_NAME_THE_TEMPLATE} If `tokens` is ok, something between them changes prompts.",
    Cause.LOST_EVENTS: "Set replay_endpoint in --kv-events-config, and check the network to the event ports.",
    Cause.SILENT_RESET: "Find what restarts the engine or empties its cache. The index mends with traffic.",
}


def tokens(fleet: Fleet, probes: list[Probe]) -> Iterator[Finding]:
    for probe in probes:
        if not probe.comparisons:
            continue
        problem, name = fleet.catalog.tokenizer_problems.get(probe.engine.dispatcher.model), probe.engine.name
        if problem == "turned off":
            yield warning(
                "The tokenizer is turned off, so prompts are matched by their text and events go unused.",
                "Leave out --tokenizer none.",
                name,
            )
        elif problem and problem.endswith("without a template"):
            yield warning(
                f"Chats are matched by their text: {problem}.",
                "No setting changes this. They are routed by what the router remembers sending.",
                name,
            )
        # A base model has no chat template, and then the engine takes no chats either.
        elif problem and any(each.ours is None for each in probe.comparisons):
            yield fault(f"Prompts are matched by their text: {problem}", _NAME_THE_TOKENIZER, name)
        else:
            yield _same_tokens(probe)


def _same_tokens(probe: Probe) -> Finding:
    name = probe.engine.name
    for each in probe.comparisons:
        if each.parts_at is not None and each.sample is TEXT:
            return fault(f"The tokenizers differ: {probe.excerpt}.", _NAME_THE_TOKENIZER, name)
        if each.parts_at is not None:
            message = f"The chat templates differ on {each.sample.name}: {probe.excerpt}."
            return fault(message, _NAME_THE_TEMPLATE, name)
        if each.fallback == "deadline":
            return skipped("The router was too busy to make its tokens in time.", name)
        if each.ours is None:
            message = f"The router cannot render {each.sample.name}, and the engine can ({each.fallback})."
            return fault(message, _NAME_THE_TEMPLATE, name)
    what = "ids" if all(each.theirs for each in probe.comparisons) else "counts"
    tried = ", ".join(each.sample.name for each in probe.comparisons)
    return ok(f"The router's token {what} are the engine's, for {tried}.", name)


def events(fleet: Fleet, probes: list[Probe]) -> Iterator[Finding]:
    for probe in probes:
        name, source, status = probe.engine.name, probe.source, fleet.feeds.status(probe.engine)
        if probe.caching_is_off:
            yield skipped("Without prefix caching there are none.", name)
        elif not probe.repeated:
            continue
        elif not probe.heard:
            yield _unheard(probe, through_redis=status.kind == "redis")
        elif status.kind == "direct" and source and not source.replay_endpoint:
            yield warning(
                "Events arrive, but with no replay socket a lost batch or a restart empties the index.",
                "Set replay_endpoint in --kv-events-config; beside --kv-event-source, name it with "
                "--kv-event-replay-source.",
                name,
            )
        else:
            way = "through Redis" if status.kind == "redis" else "straight from the engine"
            yield ok(f"A new prompt reached the index, {way}.", name)


def _unheard(probe: Probe, *, through_redis: bool) -> Finding:
    name = probe.engine.name
    if probe.batches:
        return fault(
            "Events arrive, but they do not name a prompt that the engine has just computed.",
            "Check that --kv-event-source, or the publisher's --worker-url, means this replica and no other.",
            name,
        )
    if through_redis:
        return fault(
            "Its publisher is in Redis, and passes on no events.",
            "Read the publisher's log, and check its --worker-url and --kv-event-source.",
            name,
        )
    if probe.source:
        return fault(
            f"No events arrive from {probe.source.endpoint}.",
            "Check that address against vLLM's --kv-events-config, and open its port to the router. "
            "Write it there as tcp://*:PORT, or only one subscriber can listen.",
            name,
        )
    return fault("No cache events, so the router can only guess what it holds.", _TURN_EVENTS_ON, name)


def index(fleet: Fleet) -> Iterator[Finding]:
    for engine in fleet.engines:
        trust = engine.cache.trust
        if trust.cause:
            message = f"The index is in doubt: {trust.cause.explanation}."
            yield fault(message, _RESTORE_TRUST[trust.cause], engine.name)
        elif trust.agreed:
            yield ok("It agrees with what the replicas report.", engine.name)
        else:
            yield skipped("It takes events, and traffic through a running router, to tell.", engine.name)
