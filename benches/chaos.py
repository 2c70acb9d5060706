#!/usr/bin/env python3
"""Pay through several proxies on one store while they fail, and count the effects at the backend.

The faults are kills, freezes longer than the lease, a store that is cut off, and reloads that add or
remove a fallback. The backends also throttle, and lose requests and replies. A caller repeats its key
until it has an answer, and an operator resolves each blocked key by looking at the backends.

It exits 1 unless every payment was made exactly once. Everything listens on loopback.
"""

import argparse
import asyncio
import collections
import contextlib
import random
import re
import signal
import sqlite3
import sys
import tempfile
import time
import urllib.parse
from pathlib import Path

# Each tenant uses the same keys. `/honored` is an upstream that drops the duplicates that it sees.
TENANTS = ("acme", "zenith")
POLICY = """
retry = {{ base_delay = "20ms", max_delay = "2s", pause_on_throttle = false }}
limit.learn = false
breaker.enabled = false
idempotency = {{ scope = "header:x-tenant", lease = "{lease}ms" }}
[operations.honored]
match = {{ path = "/honored" }}
retry.upstream_honors_key = true
"""
FALLBACK = '[[fallback]]\nurls = ["http://127.0.0.1:{port}"]\n'
# What a backend does with a request, and how often.
BEHAVIOURS = {"pay": 940, "throttle": 40, "unavailable": 12, "lose the request": 4, "lose the reply": 4}
FAULTS = ("kill", "freeze", "cut", "reload")
BROKEN = (OSError, EOFError, asyncio.TimeoutError)
# A run in which no payment ends for this many seconds has failed.
PATIENCE = 300

Counter = collections.Counter[str]


async def read_message(reader: asyncio.StreamReader) -> tuple[str, str]:
    head = (await reader.readuntil(b"\r\n\r\n")).decode()
    return head, (await reader.readexactly(int(header(head, "content-length") or 0))).decode()


def header(head: str, name: str) -> str:
    found = re.search(rf"\r\n{name}: (.*)\r\n", head)
    return found[1] if found else ""


class Backend:
    """One provider. A request's body names its payment."""

    def __init__(self, effects: Counter, rng: random.Random) -> None:
        self.effects, self.rng = effects, rng
        self.receipts: dict[str, str] = {}
        self.port = 0

    async def start(self) -> None:
        server = await asyncio.start_server(self.serve, "127.0.0.1", 0, backlog=1024)
        self.port = server.sockets[0].getsockname()[1]

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.suppress(*BROKEN, asyncio.CancelledError), contextlib.closing(writer):
            while reply := self.answer(*await read_message(reader)):
                writer.write(reply.encode())

    def answer(self, head: str, payment: str) -> str | None:
        (behaviour,) = self.rng.choices(list(BEHAVIOURS), list(BEHAVIOURS.values()))
        if behaviour in ("throttle", "unavailable"):
            status = 429 if behaviour == "throttle" else 503
            return f"HTTP/1.1 {status} Later\r\nretry-after: 1\r\ncontent-length: 0\r\n\r\n"
        if behaviour == "lose the request":
            return None
        receipt, key = payment, header(head, "idempotency-key")
        if head.startswith("POST /honored") and key in self.receipts:
            receipt = self.receipts[key]
        else:
            self.effects[payment] += 1
            self.receipts[key] = payment
        if behaviour == "lose the reply":
            return None
        return f"HTTP/1.1 201 Paid\r\ncontent-length: {len(receipt)}\r\n\r\n{receipt}"


class StoreLink:
    """One proxy's way to the store, which can be cut."""

    def __init__(self, store: str) -> None:
        self.store = self.location = store
        self.is_whole = asyncio.Event()
        self.is_whole.set()
        self.writers: set[asyncio.StreamWriter] = set()

    async def start(self) -> None:
        self.url = urllib.parse.urlsplit(self.store)
        if self.url.hostname:
            server = await asyncio.start_server(self.relay, "127.0.0.1", 0)
            user, at, _ = self.url.netloc.rpartition("@")
            netloc = f"{user}{at}127.0.0.1:{server.sockets[0].getsockname()[1]}"
            self.location = self.url._replace(netloc=netloc).geturl()

    async def relay(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.suppress(*BROKEN, asyncio.CancelledError):
            answers, questions = await asyncio.open_connection(self.url.hostname, self.url.port or 5432)
            await asyncio.gather(self.pump(reader, questions), self.pump(answers, writer))

    async def pump(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.writers.add(writer)
        with contextlib.suppress(*BROKEN), contextlib.closing(writer):
            while data := await reader.read(1 << 16):
                await self.is_whole.wait()
                writer.write(data)
        self.writers.discard(writer)

    async def cut(self, seconds: float, loses_data: bool) -> None:
        """PostgreSQL's traffic is held up, and then delivered or lost. SQLite's file is locked."""
        if not self.url.hostname:
            return await asyncio.to_thread(self.lock_file, seconds)
        self.is_whole.clear()
        await asyncio.sleep(seconds)
        for writer in list(self.writers) if loses_data else []:
            writer.transport.abort()
        self.is_whole.set()

    def lock_file(self, seconds: float) -> None:
        with contextlib.closing(sqlite3.connect(self.store, timeout=PATIENCE)) as database:
            database.execute("BEGIN IMMEDIATE")
            time.sleep(seconds)


class Proxy:
    def __init__(self, program: Path, folder: Path, link: StoreLink, upstream: int) -> None:
        folder.mkdir()
        self.program, self.link, self.upstream = program, link, upstream
        self.policy, self.log = folder / "pay.toml", folder / "log"
        self.process: asyncio.subprocess.Process | None = None
        self.port, self.is_reachable, self.has_fallback = 0, False, False

    def write_policy(self, text: str) -> None:
        self.policy.with_suffix(".new").write_text(text)
        self.policy.with_suffix(".new").replace(self.policy)

    async def start(self) -> None:
        flags = f"--listen 127.0.0.1:0 --upstream http://127.0.0.1:{self.upstream} --store".split()
        with self.log.open("w") as log:
            command = [str(self.program), "proxy", str(self.policy), *flags, self.link.location]
            self.process = await asyncio.create_subprocess_exec(*command, stderr=log)
        while not (said := re.search(r"listening on http://127.0.0.1:(\d+) ", self.log.read_text())):
            if self.process.returncode is not None:
                raise RuntimeError(f"a proxy did not start: {self.log.read_text()}")
            await asyncio.sleep(0.02)
        self.port, self.is_reachable = int(said[1]), True

    def send(self, number: signal.Signals) -> None:
        assert self.process and self.process.returncode is None, f"a proxy died: {self.log.read_text()[-2000:]}"
        self.is_reachable = number not in (signal.SIGKILL, signal.SIGSTOP)
        self.process.send_signal(number)

    async def kill(self) -> None:
        if self.process and self.process.returncode is None:
            self.send(signal.SIGKILL)
            await self.process.wait()


class Trial:
    def __init__(self, args: argparse.Namespace, folder: Path) -> None:
        self.args, self.folder = args, folder
        self.store: str = args.store or str(folder / "state.db")
        self.rng, self.schedule = random.Random(args.seed), random.Random(args.seed)
        self.effects: Counter = collections.Counter()
        self.counts: Counter = collections.Counter()
        self.primary, self.fallback = Backend(self.effects, self.rng), Backend(self.effects, self.rng)
        self.proxies: list[Proxy] = []
        # A store may be used for several runs.
        self.prefix = f"{time.time_ns():x}"

    def policy(self, has_fallback: bool) -> str:
        fallback = FALLBACK.format(port=self.fallback.port) if has_fallback else ""
        return POLICY.format(lease=int(self.args.lease * 1000)) + fallback

    async def start(self) -> None:
        await asyncio.gather(self.primary.start(), self.fallback.start())
        for number in range(self.args.proxies):
            proxy = Proxy(self.args.ballast, self.folder / str(number), StoreLink(self.store), self.primary.port)
            self.proxies.append(proxy)
            proxy.write_policy(self.policy(False))
            await proxy.link.start()
            await proxy.start()

    async def inject(self, fault: str, proxy: Proxy, seconds: float) -> None:
        self.counts[f"fault: {fault}"] += 1
        if fault == "kill":
            await proxy.kill()
            await proxy.start()
        elif fault == "freeze":
            proxy.send(signal.SIGSTOP)
            await asyncio.sleep(seconds)
            proxy.send(signal.SIGCONT)
        elif fault == "cut":
            await proxy.link.cut(seconds, loses_data=self.rng.random() < 0.5)
        else:
            proxy.has_fallback = not proxy.has_fallback
            proxy.write_policy(self.policy(proxy.has_fallback))
            proxy.send(signal.SIGHUP)

    async def call(self, path: str, tenant: str, key: str) -> tuple[int, str]:
        """One try at any proxy. Its status is 0 if the caller gave up."""
        port = self.rng.choice([proxy for proxy in self.proxies if proxy.is_reachable]).port
        body = f"{tenant} {key}"
        headers = f"host: 127.0.0.1\r\nx-tenant: {tenant}\r\nidempotency-key: {key}\r\ncontent-length: {len(body)}"
        with contextlib.suppress(*BROKEN):
            reader, writer = await asyncio.open_connection("127.0.0.1", port)
            with contextlib.closing(writer):
                writer.write(f"POST {path} HTTP/1.1\r\n{headers}\r\n\r\n{body}".encode())
                head, text = await asyncio.wait_for(read_message(reader), 1.5 * self.args.lease)
                return int(head[9:12]), text
        return 0, ""

    async def resolve(self, tenant: str, key: str) -> None:
        verdict = "applied" if self.effects[f"{tenant} {key}"] else "not-applied"
        command = ["keys", "resolve", key, "--scope", tenant, f"--{verdict}", "--store", self.store]
        quiet = asyncio.subprocess.DEVNULL
        process = await asyncio.create_subprocess_exec(self.args.ballast, *command, stdout=quiet, stderr=quiet)
        self.counts[f"resolved: {verdict}"] += await process.wait() == 0

    async def pay(self, number: int) -> None:
        order, tenant = number // len(TENANTS), TENANTS[number % len(TENANTS)]
        path, key = "/honored" if order % 4 == 0 else "/pay", f"{self.prefix}-{order}"
        copies = 2 if self.rng.random() < 0.1 else 1
        while True:
            replies = await asyncio.gather(*(self.call(path, tenant, key) for _ in range(copies)))
            self.counts["requests"] += copies
            receipts = [text for status, text in replies if status == 201]
            self.counts["wrong receipts"] += sum(receipt != f"{tenant} {key}" for receipt in receipts)
            if receipts or any(status == 410 for status, _ in replies):
                self.counts["never paid"] += not self.effects[f"{tenant} {key}"]
                return
            if any(status == 409 and "OutcomeUnknown" in text for status, text in replies):
                await self.resolve(tenant, key)
            else:
                await asyncio.sleep(self.args.lease / 4)
            copies = 1

    async def run(self) -> None:
        keys, faults = self.args.keys, self.args.faults
        due = {(2 * number + 1) * keys // (2 * faults): FAULTS[number % len(FAULTS)] for number in range(faults)}
        payments: set[asyncio.Task[None]] = set()
        troubles: dict[asyncio.Task[None], Proxy] = {}
        for number in range(keys):
            if number in due:
                # One proxy at least stays whole.
                for ended in await wait_until_fewer(set(troubles), len(self.proxies) - 1):
                    del troubles[ended]
                proxy = self.schedule.choice([it for it in self.proxies if it not in troubles.values()])
                seconds = self.args.lease * self.schedule.uniform(1.5, 4)
                troubles[asyncio.create_task(self.inject(due[number], proxy, seconds))] = proxy
            payments -= await wait_until_fewer(payments, self.args.callers)
            payments.add(asyncio.create_task(self.pay(number)))
            if number and number % 10_000 == 0:
                print(f"{number} keys begun", file=sys.stderr)
        await wait_until_fewer(payments | set(troubles), 1)
        # Whatever a woken proxy still means to send has time to arrive.
        await asyncio.sleep(self.args.lease + 2)


async def wait_until_fewer(tasks: set[asyncio.Task[None]], limit: int) -> set[asyncio.Task[None]]:
    """Gives the tasks that have ended, and raises what they raised."""
    while len(running := {task for task in tasks if not task.done()}) >= limit:
        ended, _ = await asyncio.wait(running, timeout=PATIENCE, return_when=asyncio.FIRST_COMPLETED)
        if not ended:
            raise RuntimeError(f"nothing has ended for {PATIENCE} s")
    for task in tasks - running:
        task.result()
    return tasks - running


async def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("ballast", type=Path, help="the ballast command")
    parser.add_argument("--store", help="a postgres:// URL (default: a temporary SQLite file)")
    parser.add_argument("--keys", type=int, default=100_000)
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--proxies", type=int, default=4, choices=range(2, 17), metavar="2..16")
    parser.add_argument("--callers", type=int, default=64, help="payments under way at once")
    parser.add_argument("--lease", type=float, default=1, help="in seconds")
    parser.add_argument("--seed", type=int, default=1, help="draws the faults; their timing is the machine's")
    args = parser.parse_args()
    if not 0 < args.faults <= args.keys:
        parser.error("--faults must be between 1 and --keys")

    began = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        trial = Trial(args, Path(folder))
        try:
            await trial.start()
            await trial.run()
        finally:
            for proxy in trial.proxies:
                await proxy.kill()
    counts, twice = trial.counts, sorted(payment for payment, times in trial.effects.items() if times > 1)
    counts.update({"keys": args.keys, "paid at the fallback": len(trial.fallback.receipts), "paid twice": len(twice)})
    for name, count in sorted(counts.items()):
        print(f"{name:24}{count:8}")
    print(f"{'seconds':24}{time.monotonic() - began:8.0f}", *twice[:20], sep="\n")
    return int(bool(twice or counts["never paid"] or counts["wrong receipts"]))


if __name__ == "__main__":
    sys.exit(asyncio.run(main()))
