"""Turns tracing on, if the settings ask for it."""

import asyncio
import logging
import threading
from functools import partial

from replica.command.errors import UsageError
from router.proxy.gateway import Gateway
from router.tracing.options import TracingOptions

log = logging.getLogger(__name__)

FLUSH_SECS = 3.0


class Tracing:
    def __init__(self, options: TracingOptions, gateway: Gateway) -> None:
        self._provider = None
        if not options.traces:
            return
        try:
            from router.tracing.export import new_provider
            from router.tracing.spans import TracedExchange

            self._provider = new_provider(options.otlp_traces_endpoint)
        except ImportError:
            raise UsageError(
                "tracing needs OpenTelemetry: in a clone of kvroute, pip install '.[otel]'"
            ) from None
        gateway.new_exchange = partial(TracedExchange, self._provider.get_tracer("kvroute"))

    async def close(self) -> None:
        """Sends the last spans. A collector that is away must not keep the process alive."""
        if self._provider:
            flush = threading.Thread(target=self._provider.shutdown, daemon=True)
            flush.start()
            await asyncio.to_thread(flush.join, FLUSH_SECS)
            if flush.is_alive():
                log.warning("the collector did not take the last spans")
