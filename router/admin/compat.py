"""The admin routes that users of vllm-router and sglang-router have in their scripts."""

import asyncio
from typing import Any

from aiohttp import web

from router.admin.server import AdminError, json_reply
from router.admin.workers import Workers, describe
from router.fleet.membership import Fleet


class OtherRouters:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._workers = Workers(fleet)

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/list_workers", self.list_workers),
            web.post("/add_worker", self.add_worker),
            web.post("/remove_worker", self.remove_worker),
            web.get("/get_loads", self.loads),
            web.get("/get_model_info", self.model_info),
            web.get("/get_server_info", self.server_info),
            web.post("/flush_cache", self.flush_cache),
        ]

    async def list_workers(self, request: web.Request) -> web.Response:
        return json_reply({"urls": list(self._fleet.replicas)})

    async def add_worker(self, request: web.Request) -> web.Response:
        return web.Response(text=f"Successfully added worker: {self._workers.join(_url(request)).url}")

    async def remove_worker(self, request: web.Request) -> web.Response:
        url = self._workers.find(_url(request)).url
        self._fleet.remove(url)
        return web.Response(text=f"Successfully removed worker: {url}")

    async def loads(self, request: web.Request) -> web.Response:
        return json_reply(
            {"workers": [{"worker": each["url"], "load": each["load"]} for each in self._described()]}
        )

    async def model_info(self, request: web.Request) -> web.Response:
        served = next((replica.served for replica in self._fleet.replicas.values() if replica.served), None)
        if served is None:
            raise AdminError(503, "No replica has answered yet.")
        return json_reply(
            {"model_id": served.model, "model_path": served.root, "max_model_len": served.max_length}
        )

    async def server_info(self, request: web.Request) -> web.Response:
        catalog = self._fleet.catalog
        return json_reply(
            {"policy": catalog.policy, "models": list(catalog.dispatchers), "workers": self._described()}
        )

    async def flush_cache(self, request: web.Request) -> web.Response:
        replicas = list(self._fleet.replicas.values())
        problems = await asyncio.gather(*(replica.flush() for replica in replicas))
        results = [
            {"url": r.url, "flushed": not why, "problem": why}
            for r, why in zip(replicas, problems, strict=True)
        ]
        return json_reply({"workers": results}, 502 if any(problems) else 200)

    def _described(self) -> list[dict[str, Any]]:
        return [describe(replica, self._fleet) for replica in self._fleet.replicas.values()]


def _url(request: web.Request) -> str:
    if "url" not in request.query:
        raise AdminError(400, "Name the replica as ?url=http://HOST:PORT")
    return request.query["url"]
