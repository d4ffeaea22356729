"""Numbers a file's sessions for users to play, reading no further than they get."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

import numpy as np

from loadgen.workloads.base import Request
from loadgen.workloads.pieces import piece_id
from loadgen.workloads.spool import Spool
from loadgen.workloads.traces.base import Recording


class Playlist:
    def __init__(self, recordings: Iterator[Recording], skip: int, spool: Spool, repeat: bool) -> None:
        self._unread = (recording for recording in islice(recordings, skip, None) if recording.requests)
        self._spool = spool
        self._repeat = repeat
        self._requests = 0

    def is_empty(self) -> bool:
        return not self._has(0)

    def read_ahead(self, sessions: int, requests: float) -> int:
        """Reads that many sessions, and then that many requests. Returns how many requests it holds."""
        self._has(sessions)
        wanted = self._requests + requests
        while self._requests < wanted and self._has(len(self._spool)):
            pass
        return self._requests

    def session(self, number: int, offset: int) -> list[Request] | None:
        """Counted from `offset`, and on round to it. A session played again has new content."""
        lap, index = 0, number + offset
        if not self._has(index):
            lap, index = number // len(self._spool), index % len(self._spool)
        if lap and not self._repeat:
            return None
        recording = self._spool.get(index)
        return [_renewed(r, recording.common, lap) if lap else r for r in recording.requests]

    def _has(self, index: int) -> bool:
        for recording in islice(self._unread, max(0, index + 1 - len(self._spool))):
            self._spool.add(0, recording)
            self._requests += len(recording.requests)
        return index < len(self._spool)


def _renewed(request: Request, common: int, lap: int) -> Request:
    ids = request.piece_ids.copy()
    ids[common:] ^= np.uint64(piece_id("lap", lap))
    return replace(request, piece_ids=ids, body=None)
