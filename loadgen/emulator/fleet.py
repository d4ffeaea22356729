"""Several emulated replicas on the running event loop."""

import os
from typing import Self

from loadgen.emulator.language import Language
from loadgen.emulator.options import EmulatorOptions
from loadgen.emulator.replica import Replica
from replica.command.errors import UsageError


class Emulator:
    """`async with Emulator(EmulatorOptions(replicas=2, instant=True)) as emulator: ...`"""

    def __init__(self, options: EmulatorOptions) -> None:
        self.options = options
        self.profile = options.engine_profile()
        self.model = options.model or options.tokenizer or self.profile.name
        self.replicas: list[Replica] = []
        self._language = Language()

    @property
    def urls(self) -> list[str]:
        return [replica.url for replica in self.replicas]

    async def __aenter__(self) -> Self:
        try:
            if self.options.tokenizer:
                await self._language.load(self.options.tokenizer, [self.model, *self.options.lora_modules])
            for _ in range(self.options.replicas):
                await self.add()
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        for replica in self.replicas:
            await replica.close()
        self._language.close()

    async def add(self) -> Replica:
        """Start one more."""
        replica = Replica(self.options, self.model, self.profile, self._language, len(self.replicas))
        self.replicas.append(replica)
        try:
            await replica.start()
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
            raise UsageError(f"cannot listen at {replica.url} or on its event ports: {cause}") from None
        return replica
