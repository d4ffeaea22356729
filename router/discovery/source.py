"""What the ways of finding replicas have in common."""

import asyncio
import logging
from abc import ABC, abstractmethod
from typing import NoReturn

from router.discovery.roster import Roster, Seen

log = logging.getLogger(__name__)


class Source(ABC):
    """While it fails, the replicas that it last saw stay: their health checks still guard them."""

    def __init__(self, name: str, roster: Roster) -> None:
        self.name = name
        self.up = False
        self.tried = asyncio.Event()
        self._roster = roster
        self._problem: str | None = None

    @abstractmethod
    async def run(self) -> NoReturn: ...

    def saw(self, seen: Seen) -> None:
        if self._problem:
            log.info("discovery works again", extra={"source": self.name})
        self.up, self._problem = True, None
        self._roster.update(self.name, seen)
        self.tried.set()

    def failed(self, problem: str) -> None:
        if problem != self._problem:
            log.warning(
                "cannot look for replicas; keeping those that we have",
                extra={"source": self.name, "problem": problem},
            )
        self.up, self._problem = False, problem
        self.tried.set()
