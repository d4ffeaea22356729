"""API keys and the tenants that they belong to, from flags and from a file that may change."""

import asyncio
import logging
import re
from hashlib import sha256
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, SecretStr, ValidationError

from replica.command.errors import UsageError
from replica.command.files import read_yaml
from replica.command.options import describe
from router.http.messages import Headers
from router.prompts.call import Salting
from router.settings import Key, Settings
from router.tenants.tenant import Bucket, Tenant

log = logging.getLogger(__name__)

RECHECK_SECS = 1.0
LEAST_SECRET_LENGTH = 16
HASHED = "sha256:"


class _Strict(BaseModel):
    model_config = ConfigDict(
        extra="forbid", defer_build=True, coerce_numbers_to_str=True, allow_inf_nan=False
    )


class TenantEntry(_Strict):
    keys: list[Key] = Field(min_length=1)
    group: str | None = None
    priority: int = 0
    best_priority: int | None = None
    requests_per_minute: PositiveFloat | None = None
    prompt_tokens_per_minute: PositiveFloat | None = None


class TenantsFile(_Strict):
    version: Literal["1"] = "1"
    secret: SecretStr | None = None
    tenants: dict[str, TenantEntry]


class Directory:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._open = None if settings.api_key or settings.tenants_file else Tenant(best_priority=-(1 << 31))
        # By digest, so that the time of a look-up says nothing about a key.
        self._by_key: dict[bytes, Tenant] = {}
        self._seen = self._version()
        self._load()

    @property
    def by_name(self) -> dict[str, Tenant]:
        return {tenant.name: tenant for tenant in self._by_key.values()}

    def identify(self, headers: Headers) -> Tenant | None:
        if self._open:
            return self._open
        scheme, _, bearer = headers.get(b"authorization", b"").partition(b" ")
        keys = (bearer if scheme.lower() == b"bearer" else b"", headers.get(b"x-api-key", b""))
        return next(
            filter(None, (self._by_key.get(sha256(key.strip()).digest()) for key in keys if key)), None
        )

    def reload(self) -> None:
        """A file that is wrong changes nothing."""
        try:
            self._load()
        except UsageError as error:
            log.error("the tenants stay as they were", extra={"problem": str(error)})
        else:
            log.info("tenants reloaded", extra={"keys": len(self._by_key)})

    async def follow(self) -> None:
        while self._settings.tenants_file:
            await asyncio.sleep(RECHECK_SECS)
            if (version := self._version()) != self._seen:
                self._seen = version
                self.reload()

    def _version(self) -> tuple[int, ...] | None:
        try:
            stat = self._settings.tenants_file.stat() if self._settings.tenants_file else None
        except OSError:
            return None
        return stat and (stat.st_ino, stat.st_mtime_ns, stat.st_size)

    def _load(self) -> None:
        path, flagged = self._settings.tenants_file, self._settings.api_key
        if path is None:
            anyone = Tenant(best_priority=-(1 << 31))
            self._by_key = {_digest(key, "--api-key"): anyone for key in flagged}
            return
        file = _read(path)
        secret = self._settings.salt_secret or file.secret
        if secret is None or len(secret.get_secret_value()) < LEAST_SECRET_LENGTH:
            raise UsageError(
                f"{path}: tenants need a `secret` (or --salt-secret) of {LEAST_SECRET_LENGTH}+ characters"
            )
        entries = list(file.tenants.items()) + ([("", TenantEntry(keys=flagged))] if flagged else [])
        before = self.by_name
        by_key: dict[bytes, Tenant] = {}
        for name, entry in entries:
            tenant = _tenant(name, entry, secret.get_secret_value().encode(), before.get(name, Tenant()))
            for key in entry.keys:
                place = f"{path}: tenants.{name}.keys" if name else "--api-key"
                owner = by_key.setdefault(_digest(key, place), tenant)
                if owner is not tenant:
                    raise UsageError(f"{path}: {owner.name} and {name or '--api-key'} have a key in common")
        self._by_key = by_key


def _read(path: Path) -> TenantsFile:
    document = read_yaml(path, as_text=True)
    try:
        return TenantsFile.model_validate(document)
    except ValidationError as error:
        # A misspelt key also leaves a required one missing, and is the better thing to report.
        first = min(error.errors(), key=lambda details: details["type"] != "extra_forbidden")
        origins = {str(name): f"{path}: {name}" for name in (*document, *TenantsFile.model_fields)}
        raise UsageError(describe(first, TenantsFile, origins)) from None


def _digest(key: SecretStr, place: str) -> bytes:
    text = key.get_secret_value()
    if not text.startswith(HASHED):
        return sha256(text.encode()).digest()
    if not re.fullmatch(r"[0-9a-fA-F]{64}", digits := text.removeprefix(HASHED).strip()):
        raise UsageError(f"{place}: {HASHED} takes 64 hex digits")
    return bytes.fromhex(digits)


def _tenant(name: str, entry: TenantEntry, secret: bytes, before: Tenant) -> Tenant:
    # The prefixes keep a tenant out of a group that happens to have its name.
    group = f"group:{entry.group}" if entry.group else f"tenant:{name}"
    return Tenant(
        name,
        Salting(secret, group),
        entry.priority,
        entry.priority if entry.best_priority is None else entry.best_priority,
        _bucket(entry.requests_per_minute, before.requests),
        _bucket(entry.prompt_tokens_per_minute, before.prompt_tokens),
    )


def _bucket(per_minute: float | None, before: Bucket | None) -> Bucket | None:
    if per_minute is None:
        return None
    return Bucket(per_minute / 60, per_minute, *((before.spent, before.at) if before else ()))
