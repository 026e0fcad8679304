"""Many clients of a service, in one thread and on plain streams, so that they cost little beside the service."""

import asyncio
import json
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import uvloop

from benchmarks.workloads import VOLUME_GB

NO_ANSWER = 0
_PATIENCE_S = 60


class Answer(NamedTuple):
    method: str
    status: int
    #: From before the connection was opened until the last byte.
    wall_s: float


@dataclass
class Clients:
    """One for each token. Each sends its next request when it has the last one's answer."""

    port: int
    tokens: Sequence[str]
    answers: list[Answer] = field(default_factory=list)
    wall_s: float = 0
    #: What the clients themselves have used.
    cpu_s: float = 0

    def work(self, rounds: int) -> None:
        """In a round, a client creates a volume, shows it, lists its volumes and deletes it."""
        began_s, began_cpu_s = time.monotonic(), time.thread_time()
        uvloop.run(self._all(rounds))
        self.wall_s += time.monotonic() - began_s
        self.cpu_s += time.thread_time() - began_cpu_s

    async def _all(self, rounds: int) -> None:
        await asyncio.gather(*(self._one(token, rounds) for token in self.tokens))

    async def _one(self, token: str, rounds: int) -> None:
        for _ in range(rounds):
            if made := await self._ask(token, "POST", "", {"volume": {"size": VOLUME_GB}}):
                its_id = made["volume"]["id"]
                await self._ask(token, "GET", f"/{its_id}")
                listed = await self._ask(token, "GET", "/detail")
                if listed and (its_id, "available") not in [(each["id"], each["status"]) for each in listed["volumes"]]:
                    raise RuntimeError(f"a create was answered before it was done: {listed}")
                await self._ask(token, "DELETE", f"/{its_id}")

    async def _ask(self, token: str, method: str, path: str, body: object = None) -> Any:
        """The answer's JSON, if it has any and is a success."""
        text = "" if body is None else json.dumps(body)
        request = (
            f"{method} /v3/volumes{path} HTTP/1.1\r\nHost: 127.0.0.1:{self.port}\r\nConnection: close\r\n"
            f"X-Auth-Token: {token}\r\nContent-Type: application/json\r\nContent-Length: {len(text)}\r\n\r\n{text}"
        )
        began_s = time.monotonic()
        try:
            async with asyncio.timeout(_PATIENCE_S):
                reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
                with closing(writer):
                    writer.write(request.encode())
                    head, _, content = (await reader.read()).partition(b"\r\n\r\n")
        except OSError:
            head = content = b""
        status = int(head.split()[1]) if head else NO_ANSWER
        self.answers.append(Answer(method, status, time.monotonic() - began_s))
        return json.loads(content) if content and status < 300 else None
