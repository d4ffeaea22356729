"""Tells Kubernetes which pod to remove first."""

import logging
from math import inf, log2

from router.discovery.discovery import Discovery
from router.discovery.roster import Pod

log = logging.getLogger(__name__)

ANNOTATION = "controller.kubernetes.io/pod-deletion-cost"
POD_SECS = 60.0
"""The least time between two writes to one pod."""
MOST_WRITES = 16
"""In one round."""
STEP = 0.4
"""How far the worth must move, in doublings, before it is written again."""
FLOOR_SECS = 0.1


class DeletionCosts:
    def __init__(self, discovery: Discovery) -> None:
        self.writes = self.failures = 0
        self._discovery = discovery
        self._written: dict[Pod, tuple[float, float]] = {}
        """The worth last written, and when."""
        self._problem = ""

    def forget(self) -> None:
        """Another router is writing them."""
        self._written.clear()

    async def write(self, worth: dict[str, float], now: float) -> None:
        """`worth` is in seconds, by URL. Each write is an event for all that watch pods, so few are made."""
        pods = {pod: worth[url] for url, pod in self._discovery.pods.items() if url in worth}
        self._written = {pod: written for pod, written in self._written.items() if pod in pods}
        moved = {pod: self._moved(pod, seconds, now) for pod, seconds in pods.items()}
        due = sorted((pod for pod in pods if moved[pod] >= STEP), key=moved.__getitem__, reverse=True)
        for pod in due[:MOST_WRITES]:
            try:
                await self._discovery.annotate(
                    pod, {ANNOTATION: str(min(round(pods[pod] * 1000), 2**31 - 1))}
                )
            except OSError as error:
                self.failures += 1
                if str(error) != self._problem:
                    self._problem = str(error)
                    log.warning(
                        "cannot set a pod's deletion cost", extra={"pod": pod.name, "problem": str(error)}
                    )
                return
            self.writes += 1
            self._written[pod], self._problem = (pods[pod], now), ""

    def _moved(self, pod: Pod, seconds: float, now: float) -> float:
        if pod not in self._written:
            return inf
        written, at = self._written[pod]
        return abs(log2((seconds + FLOOR_SECS) / (written + FLOOR_SECS))) if now - at >= POD_SECS else 0.0
