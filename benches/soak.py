#!/usr/bin/env python3
"""Keep `ballast proxy` under bad peers, reloads and backend restarts, and check that it holds on to nothing.

It runs with 256 MiB of data memory (RLIMIT_DATA) and 1,024 descriptors. The load pauses after the
first minute and at the end, and what the proxy then holds is compared. Needs Linux. Everything
listens on loopback.
"""

import argparse
import asyncio
import collections
import contextlib
import os
import random
import re
import resource
import signal
import socket
import struct
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path

MIB = 1 << 20
BLOCK = bytes(64 << 10)
# mimalloc, and glibc for SQLite, keep some of what was freed, unless they have these settings. SQLite also fills its page cache.
TRIMMING = {"MIMALLOC_PURGE_DELAY": "0", "MALLOC_MMAP_THRESHOLD_": "16384", "MALLOC_TRIM_THRESHOLD_": "16384"}
MEMORY_TOLERANCE_MIB, TRIMMED_TOLERANCE_MIB = 16, 4
# What a call may get while the backend restarts or the proxy is full.
EXPECTED_FAILURES = {502, 503, 504}
POLICY = """
adaptive = {adaptive}
retry = {{ base_delay = "20ms", max_attempts = {attempts} }}
timeout = {{ attempt = "3s", total = "6s" }}
breaker = {{ failure_threshold = 50, recovery_timeout = "1s" }}
idempotency = {{ scope = "none", ttl = "30s" }}
proxy = {{ upstream = "http://127.0.0.1:{port}", path_prefix = "{prefix}" }}
"""

Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]
BROKEN = (OSError, EOFError, asyncio.LimitOverrunError, asyncio.TimeoutError)


def reset(writer: asyncio.StreamWriter) -> None:
    with contextlib.suppress(OSError):
        writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    writer.transport.abort()


async def skip(reader: asyncio.StreamReader, head: bytes) -> None:
    """Reads the body whose length `head` gives."""
    length = re.search(rb"content-length: (\d+)", head)
    left = int(length[1]) if length else 0
    while left:
        left -= len(await reader.readexactly(min(left, len(BLOCK))))


async def pour(writer: asyncio.StreamWriter, size: int) -> None:
    for _ in range(size // len(BLOCK)):
        writer.write(BLOCK)
        await writer.drain()


class Backend:
    """An HTTP/1.1 server whose path says how it misbehaves."""

    def __init__(self) -> None:
        self.port = 0
        self.writers: set[asyncio.StreamWriter] = set()

    async def start(self) -> None:
        self.server = await asyncio.start_server(self.serve, "127.0.0.1", self.port, backlog=1024)
        self.port = self.server.sockets[0].getsockname()[1]

    def crash(self) -> None:
        self.server.close()
        for writer in list(self.writers):
            reset(writer)

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.writers.add(writer)
        with contextlib.suppress(*BROKEN, asyncio.CancelledError):
            while await self.answer(await reader.readuntil(b"\r\n\r\n"), reader, writer):
                await writer.drain()
        self.writers.discard(writer)
        writer.close()

    async def answer(self, head: bytes, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> bool:
        """Says whether the connection can take another request."""
        path = head.split()[1]
        if path == b"/deaf":
            await asyncio.sleep(30)
            return False
        await skip(reader, head)
        if path == b"/tunnel":
            writer.write(b"HTTP/1.1 101 OK\r\nconnection: upgrade\r\nupgrade: echo\r\n\r\n")
            while data := await reader.read(len(BLOCK)):
                writer.write(data)
                await writer.drain()
        elif path in (b"/endless", b"/cut"):
            writer.write(b"HTTP/1.1 200 OK\r\ncontent-length: 99999999999\r\n\r\n")
            await pour(writer, MIB if path == b"/cut" else 1 << 36)
        elif path == b"/huge-head":
            writer.write(b"HTTP/1.1 200 OK\r\nfiller: " + b"x" * MIB)
        else:
            await asyncio.sleep(1 if path == b"/slow" else 0)
            status = b"503" if path == b"/flaky" and random.random() < 0.3 else b"200"
            writer.write(b"HTTP/1.1 " + status + b" OK\r\ncontent-length: 2\r\n\r\nok")
            return True
        return False


class Load:
    """The callers. Each public method is one visit by one kind of them."""

    def __init__(self, port: int) -> None:
        self.port = port
        self.visits: collections.Counter[str] = collections.Counter()
        self.statuses: collections.Counter[int] = collections.Counter()
        self.refused = 0

    @contextlib.asynccontextmanager
    async def _open(self, line: str = "", *headers: str) -> AsyncIterator[Streams]:
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        try:
            if line:
                writer.write("\r\n".join([f"{line} HTTP/1.1", "host: soak", *headers, "", ""]).encode())
            yield reader, writer
        finally:
            reset(writer)

    async def _call(self, line: str, size: int = 0, *headers: str) -> int:
        async with self._open(line, f"content-length: {size}", *headers) as (reader, writer):
            await pour(writer, size)
            head = await reader.readuntil(b"\r\n\r\n")
            await skip(reader, head)
            return int(head[9:12])

    async def ordinary(self) -> None:
        line, key = random.choice(["GET /", "GET /other/", "GET /flaky", "POST /"]), f"idempotency-key: {os.urandom(8).hex()}"
        status = 0
        with contextlib.suppress(*BROKEN):
            status = await asyncio.wait_for(self._call(line, 0, *[key][: line == "POST /"]), 20)
        self.statuses[status] += 1

    async def large_uploads(self) -> None:
        """Together they are more than --replay-memory, and the last is more than http.replay_limit."""
        uploads = [self._call("PUT /slow", size * MIB) for size in [12] * 8 + [40]]
        await asyncio.gather(*uploads, return_exceptions=True)

    async def bad_backend(self) -> None:
        await self._call(*random.choice([("PUT /deaf", 8 * MIB), ("GET /cut",), ("GET /huge-head",)]))

    async def huge_head(self) -> None:
        await self._call("GET /", 0, "filler: " + "x" * MIB)

    async def slow(self) -> None:
        """Says nothing, sends half a body, or reads nothing, for longer than any limit."""
        async with self._open(*random.choice([(), ("PUT /", "content-length: 9"), ("GET /endless",)])):
            await asyncio.sleep(15)

    async def vanishing(self) -> None:
        async with self._open(*random.choice([("GET /slow",), ("PUT /", "content-length: 9"), ("GET /endless",)])):
            await asyncio.sleep(random.random() / 4)

    async def tunnel(self) -> None:
        async with self._open("GET /tunnel", "connection: upgrade", "upgrade: echo") as (reader, writer):
            await reader.readuntil(b"\r\n\r\n")
            await pour(writer, random.choice([len(BLOCK), 64 * MIB]))

    async def http2(self) -> None:
        """Asks for eight downloads, and never opens their windows."""
        def frame(kind: int, flags: int, stream: int, payload: bytes = b"") -> bytes:
            return len(payload).to_bytes(3, "big") + struct.pack(">BBI", kind, flags, stream) + payload

        request = b"\x82\x86\x04\x08/endless\x01\x04soak"
        async with self._open() as (_, writer):
            writer.write(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + frame(4, 0, 0))
            writer.writelines(frame(1, 5, stream, request) for stream in range(1, 16, 2))
            await asyncio.sleep(10)

    async def flood(self) -> None:
        """More connections than the proxy takes."""
        async with contextlib.AsyncExitStack() as held:
            for _ in range(400):
                await held.enter_async_context(self._open())
            self.refused += await self._call("GET /") == 503


async def every(seconds: float, visit: Callable[[], Awaitable[None]], visits: collections.Counter[str]) -> None:
    while True:
        await asyncio.sleep(seconds * random.uniform(0.5, 1.5))
        visits[visit.__name__] += 1
        with contextlib.suppress(*BROKEN):
            await asyncio.wait_for(visit(), 30)


class Soak:
    def __init__(self, folder: Path) -> None:
        self.folder, self.backend = folder, Backend()

    def write_policies(self) -> None:
        for name, prefix, adaptive in ("main", "/", "false"), ("other", "/other", "true"):
            policy = POLICY.format(attempts=random.randint(2, 5), port=self.backend.port, prefix=prefix, adaptive=adaptive)
            (self.folder / f"{name}.toml").write_text(policy)

    async def start(self, ballast: str, env: dict[str, str]) -> None:
        def cap() -> None:
            resource.setrlimit(resource.RLIMIT_DATA, (256 * MIB, 256 * MIB))
            resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))

        await self.backend.start()
        self.write_policies()
        flags = "--listen 127.0.0.1:0 --admin 127.0.0.1:0 --threads 2 --replay-memory 64MiB --stall-timeout 5s"
        flags += " --store state.db"
        self.log = self.folder / "log"
        with self.log.open("w") as log:
            self.proxy = await asyncio.create_subprocess_exec(
                os.path.abspath(ballast), "proxy", ".", *flags.split(), "--access-log", os.devnull,
                cwd=self.folder, env=env, stderr=log, preexec_fn=cap)
        while "listening on" not in self.log.read_text():
            self.check_alive()
            await asyncio.sleep(0.1)
        self.admin_port, port = map(int, re.findall(r"on http://127.0.0.1:(\d+)", self.log.read_text())[:2])
        self.load = Load(port)

    def check_alive(self) -> None:
        if self.proxy.returncode is not None:
            sys.exit(f"the proxy ended with {self.proxy.returncode}:\n{self.log.read_text()[-2000:]}")

    async def reload(self) -> None:
        self.write_policies()
        if random.random() < 0.5:
            self.proxy.send_signal(signal.SIGHUP)

    async def restart_backend(self) -> None:
        self.backend.crash()
        await asyncio.sleep(1)
        await self.backend.start()

    async def run(self, seconds: float) -> None:
        load = self.load
        visitors = [(0.1, load.ordinary)] * 4 + [(1, load.slow)] * 8 + [
            (0.2, load.vanishing), (1, load.bad_backend), (2, load.huge_head), (2, load.tunnel), (2, load.http2),
            (10, load.large_uploads), (25, load.flood), (5, self.reload), (25, self.restart_backend)]
        tasks = [asyncio.create_task(every(pause, visit, load.visits)) for pause, visit in visitors]
        done, _ = await asyncio.wait([*tasks, asyncio.create_task(self.proxy.wait())], timeout=seconds,
                                     return_when=asyncio.FIRST_COMPLETED)
        self.check_alive()
        for task in done:
            task.result()
        # A cancellation can be lost when it meets the end of a `wait_for`.
        while tasks := [task for task in tasks if task.cancel()]:
            await asyncio.sleep(0.1)

    async def at_rest(self) -> dict[str, int]:
        """What the proxy holds once its limits have run out, and it has dropped its dead pooled connections."""
        await asyncio.sleep(12)
        await self.restart_backend()
        await asyncio.sleep(6)
        self.check_alive()
        status = Path(f"/proc/{self.proxy.pid}/status").read_text()
        figures = {name: int(number) for name, number in re.findall(r"(VmRSS|VmHWM):\s+(\d+)", status)}
        held = {"memory, MiB": figures["VmRSS"] >> 10, "descriptors": len(os.listdir(f"/proc/{self.proxy.pid}/fd"))}
        self.peak_memory = figures["VmHWM"] >> 10
        reader, writer = await asyncio.open_connection("127.0.0.1", self.admin_port)
        writer.write(b"GET /metrics HTTP/1.0\r\n\r\n")
        metrics = dict(re.findall(r"^ballast_proxy_(\w+) (\d+)", (await reader.read()).decode(), re.MULTILINE))
        writer.close()
        gauges = "tasks", "connections", "requests", "upstream_connections", "replay_bytes"
        return held | {name.replace("_", " "): int(metrics[name]) for name in gauges}


async def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ballast", help="a build of the command")
    parser.add_argument("--minutes", type=float, default=20, help="of load, counting the first")
    parser.add_argument("--trim", action="store_true", help="have the allocators give freed memory back, so that a small leak shows")
    args = parser.parse_args()
    if args.minutes <= 1:
        parser.error("--minutes must be more than 1")
    random.seed(1)
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)

    with tempfile.TemporaryDirectory() as folder:
        soak, started = Soak(Path(folder)), time.monotonic()
        await soak.start(args.ballast, TRIMMING if args.trim else {})
        try:
            await soak.run(60)
            first = await soak.at_rest()
            print(f"after the first minute: {first}", flush=True)
            await soak.run((args.minutes - 1) * 60)
            last = await soak.at_rest()
            soak.proxy.terminate()
            code = await asyncio.wait_for(soak.proxy.wait(), 40)
        finally:
            with contextlib.suppress(ProcessLookupError):
                soak.proxy.kill()
        log = soak.log.read_text()

    print("\n| At rest | After the first minute | At the end |\n| --- | --- | --- |")
    for name in first:
        print(f"| {name} | {first[name]} | {last[name]} |")
    statuses = soak.load.statuses
    print(f"\n{time.monotonic() - started:.0f} s; peak memory {soak.peak_memory} MiB; {log.count('reloaded')} reloads")
    print(f"visits: {dict(soak.load.visits)}\nordinary calls by status (0 is none): {dict(statuses)}")
    tolerance = {"memory, MiB": TRIMMED_TOLERANCE_MIB if args.trim else MEMORY_TOLERANCE_MIB}
    faults = [f"{name} grew" for name in first if last[name] > first[name] + tolerance.get(name, 0)]
    faults += [fault for fault, found in {
        "fewer than 90% of ordinary calls succeeded": statuses[200] < 0.9 * statuses.total(),
        "an ordinary call got no answer, or a wrong one": set(statuses) - {200} - EXPECTED_FAILURES,
        "no flood was refused": not soak.load.refused,
        "no reload took effect": "reloaded" not in log,
        "the proxy panicked": "panicked" in log,
        f"the proxy stopped with {code}": code,
    }.items() if found]
    print("FAILED: " + "; ".join(faults) if faults else "passed")
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(asyncio.run(main()))
