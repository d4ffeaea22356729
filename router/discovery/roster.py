"""Turns what the sources see into changes to the fleet.

A replica that was in the fleet before a source saw it, by flag or by admin call, is never removed.
Only changes are applied, so a replica that an operator has drained stays out.
"""

import logging
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from router.fleet.membership import Fleet

log = logging.getLogger(__name__)


class Pod(NamedTuple):
    namespace: str
    name: str
    uid: str


type Seen = Mapping[str, Pod | None]
"""URLs, each with its pod if the source knows of pods."""


class Roster:
    def __init__(self, fleet: Fleet) -> None:
        self.seen: Seen = {}
        self._fleet = fleet
        self._by_source: dict[str, Seen] = {}
        self._ours: set[str] = set()
        self._leaving: Seen = {}

    def update(self, source: str, seen: Seen) -> None:
        """Take all that one source sees now."""
        self._by_source[source] = seen
        now: dict[str, Pod | None] = {}
        for each in self._by_source.values():
            now |= {url: pod or now.get(url) for url, pod in each.items()}
        before, self.seen = self.seen, now
        last = {**self._leaving, **before}
        for url, pod in now.items():
            replaced = bool(pod and last.get(url) and pod != last[url])
            if replaced and url in self._fleet.replicas:
                self._fleet.renew(url)
            if replaced or url not in before:
                self._admit(url, pod)
        for url in self._ours - now.keys():
            self._ours.remove(url)
            if url in self._fleet.replicas:
                self._fleet.remove(url)
        self._leaving = {
            url: pod for url, pod in last.items() if url not in now and url in self._fleet.replicas
        }

    def _admit(self, url: str, pod: Pod | None) -> None:
        present = self._fleet.replicas.get(url)
        if present and not present.draining:
            return
        try:
            self._fleet.add(url)
        except ValueError as error:
            log.warning("a replica is left out", extra={"replica": url, "problem": str(error)})
        else:
            self._ours.add(url)
            log.info("replica found", extra={"replica": url} | ({"pod": pod.name} if pod else {}))
