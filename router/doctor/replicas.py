"""Checks of the engines themselves: that they answer, cache, report their hits and are alike."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from time import monotonic

from router.doctor.findings import Finding, fault, ok, skipped, warning
from router.doctor.probes import Probe
from router.fleet.engine import Engine
from router.fleet.membership import Fleet

_SEE_ITS_LOG = "Read the replica's log, and restart it if it does not recover."
_GIVE_THE_KEY = "Give the router vLLM's key as --api-key, or as --worker-api-key if clients have other keys."
_TRAITS: dict[str, Callable[[Engine], object]] = {
    "model folder or hub name": lambda e: e.replica.served and e.replica.served.root,
    "vLLM release": lambda e: e.replica.release and "{}.{}".format(*e.replica.release),
    "--max-model-len": lambda e: e.max_length,
    "--block-size": lambda e: e.metrics.block_size,
    "--kv-cache-dtype": lambda e: e.metrics.config.get("cache_dtype"),
}


def answering(fleet: Fleet, probes: list[Probe]) -> Iterator[Finding]:
    if not fleet.replicas:
        yield fault("There are no replicas.", "Name them with --worker-urls, or check the discovery flags.")
    probed = {probe.engine.replica for probe in probes}
    for url, replica in fleet.replicas.items():
        if replica.draining:
            yield skipped("Draining.", url)
        elif replica not in probed:
            yield fault(
                f"Out of service: {replica.health.reason or 'it does not list its models'}.",
                "Check that vLLM has finished starting, and that its --host and --port give this address.",
                url,
            )
    yield from map(_answer, probes)


def _answer(probe: Probe) -> Finding:
    name, failure = probe.engine.name, probe.failure
    if failure in (401, 403):
        return fault("It refuses the router's key.", _GIVE_THE_KEY, name)
    if failure in (429, 503) or (isinstance(failure, TimeoutError) and probe.kept_working):
        return warning("Too busy to be tested.", "Try again later, or with a longer --timeout-secs.", name)
    if isinstance(failure, TimeoutError):
        return fault("It passes its health check, and makes no tokens.", _SEE_ITS_LOG, name)
    if failure is not None:
        how = f"status {failure}" if isinstance(failure, int) else failure.strerror or failure
        return fault(f"A test request failed: {how}.", _SEE_ITS_LOG, name)
    if trouble := probe.engine.trouble(monotonic()):
        return warning(f"It answers now, but the router avoids it: {trouble}.", _SEE_ITS_LOG, name)
    if probe.comparisons or probe.repeated:
        return ok("Up, and generating.", name)
    if probe.engine.dispatcher.model:  # such as one for embeddings
        return skipped("It is up, and takes neither completions nor chats.", name)
    return fault("It lists no model and serves no request.", "Check that this URL is vLLM's own.", name)


def prefix_caching(probes: list[Probe]) -> Iterator[Finding]:
    for probe in probes:
        name, is_on = probe.engine.name, "enable_prefix_caching" in probe.engine.metrics.config
        if probe.caching_is_off:
            yield fault("Prefix caching is off.", "Start vLLM with --enable-prefix-caching.", name)
        elif probe.cached_tokens:
            yield ok("A repeated prompt hits.", name)
        elif probe.cached_tokens == 0:
            yield (warning if is_on else fault)(
                "A prompt that was repeated at once did not hit.",
                "Check that prefix caching is on, and that this URL is one engine and not a load balancer.",
                name,
            )
        elif is_on:
            yield ok("On, as its metrics say.", name)
        elif probe.repeated:
            yield skipped("Neither its metrics nor its replies tell.", name)


def cached_tokens(probes: list[Probe]) -> Iterator[Finding]:
    for probe in probes:
        engine = probe.engine
        if probe.cached_tokens is not None:
            yield ok("Replies say how many tokens were cached.", engine.name)
        elif probe.repeated and not probe.caching_is_off:
            is_sglang = engine.replica.served and engine.replica.served.is_sglang
            yield warning(
                "Replies do not say how many tokens were cached, so hit rates are the router's estimates.",
                "Start SGLang with --enable-cache-report."
                if is_sglang
                else "Start vLLM with --enable-prompt-tokens-details.",
                engine.name,
            )


def alike(probes: list[Probe]) -> Iterator[Finding]:
    """Caches of different sizes are no fault: a fleet may mix GPUs."""
    pools: defaultdict[str, list[Probe]] = defaultdict(list)
    for probe in probes:
        pools[probe.engine.dispatcher.model].append(probe)
    for model, pool in pools.items():
        findings = [*_tokenize_alike(model, pool), *_set_alike(model, [probe.engine for probe in pool])]
        yield from findings or [ok("The replicas of each model agree.", *(p.engine.name for p in pool))]


def _tokenize_alike(model: str, pool: list[Probe]) -> Iterator[Finding]:
    samples: defaultdict[str, dict[str, object]] = defaultdict(dict)
    for probe in pool:
        for each in probe.comparisons:
            if each.theirs:
                samples[each.sample.name][probe.engine.name] = tuple(each.theirs)
    for sample, ids in samples.items():
        if odd := _odd_ones(ids)[1]:
            yield fault(
                f"They make other tokens of {sample} than the rest of {model or 'the fleet'}.",
                "Give every replica the same model revision, --tokenizer and --chat-template flags.",
                *odd,
            )
            return


def _set_alike(model: str, engines: list[Engine]) -> Iterator[Finding]:
    for trait, read in _TRAITS.items():
        usual, odd = _odd_ones({engine.name: value for engine in engines if (value := read(engine))})
        for name, value in odd.items():
            yield warning(
                f"Their {trait} is {value}, where the rest of {model or 'the fleet'} has {usual}.",
                "Unless a rollout is under way, start all replicas of a model alike.",
                name,
            )


def _odd_ones(values: dict[str, object]) -> tuple[object, dict[str, object]]:
    """The most common value, and the replicas that have another."""
    usual = Counter(values.values()).most_common(1)[0][0] if values else None
    return usual, {name: value for name, value in values.items() if value != usual}
