#!/usr/bin/env python3
"""Run fleets of proxies against one quota, and see how much of it they use and what they lose.

The provider is a stand-in with a quota in tokens, which refills steadily as OpenAI's and Anthropic's
do. One call in five costs 2,000 tokens, and the others 100. Everything listens on loopback.

It exits 1 if a fleet of `ballast` loses a call, is throttled on more than one call in ten, or uses
less than 90% of the quota. With --faults it instead kills proxies and cuts the store off.
"""

import argparse
import asyncio
import contextlib
import dataclasses
import json
import math
import random
import sys
import tempfile
import time
from pathlib import Path

from chaos import BROKEN, Proxy, StoreLink, read_message

TOKENS_A_SECOND = 8000
LATENCY = 0.05
POLICIES = {
    "headers": 'preset = "model"\n',
    "shared": f'preset = "model"\nlimit = {{ max_tokens = "{TOKENS_A_SECOND * 60}/min", shared = true }}\n',
}


class Provider:
    """Its bucket starts empty, and holds `bucket` seconds of the quota. With none it refuses nothing."""

    def __init__(self, bucket: float | None, tells_quota: bool) -> None:
        self.size = TOKENS_A_SECOND * bucket if bucket else math.inf
        self.level, self.filled_at = 0.0 if bucket else math.inf, time.monotonic()
        self.tells_quota = tells_quota
        # When each request came, and the tokens that it was given. A 429 gives none.
        self.log: list[tuple[float, int]] = []

    async def start(self) -> None:
        server = await asyncio.start_server(self.serve, "127.0.0.1", 0, backlog=1024)
        self.port: int = server.sockets[0].getsockname()[1]

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.suppress(*BROKEN, asyncio.CancelledError), contextlib.closing(writer):
            while True:
                _, body = await read_message(reader)
                status, headers, reply = await self.answer(json.loads(body)["max_tokens"])
                text = json.dumps(reply)
                headers |= {"content-type": "application/json", "content-length": len(text)}
                lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
                writer.write(f"HTTP/1.1 {status} X\r\n{lines}\r\n{text}".encode())

    async def answer(self, tokens: int) -> tuple[int, dict[str, object], object]:
        now = time.monotonic()
        self.level = min(self.size, self.level + TOKENS_A_SECOND * (now - self.filled_at))
        self.filled_at = now
        wait = (tokens - self.level) / TOKENS_A_SECOND
        self.log.append((now, 0 if wait > 0 else tokens))
        self.level -= self.log[-1][1]
        headers: dict[str, object] = {}
        if self.tells_quota:
            headers["x-ratelimit-limit-tokens"] = TOKENS_A_SECOND * 60
            headers["x-ratelimit-remaining-tokens"] = int(self.level)
            headers["x-ratelimit-reset-tokens"] = f"{round((self.size - self.level) / TOKENS_A_SECOND * 1000)}ms"
        if wait > 0:
            headers |= {"retry-after": math.ceil(wait), "retry-after-ms": math.ceil(wait * 1000)}
            return 429, headers, {"error": {"message": "Rate limit reached", "code": "rate_limit_exceeded"}}
        await asyncio.sleep(LATENCY * random.uniform(0.5, 1.5))
        choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": "ok"}}
        usage = {"prompt_tokens": 0, "completion_tokens": tokens, "total_tokens": tokens}
        return 200, headers, {"id": "1", "model": "gpt-4o-mini", "choices": [choice], "usage": usage}

    def used(self, start: float, seconds: float) -> float:
        """The part of the quota that was spent in that time."""
        return sum(tokens for at, tokens in self.log if 0 <= at - start < seconds) / (TOKENS_A_SECOND * seconds)

    def peak(self, start: float, end: float) -> float:
        """The most that was spent in any ten seconds."""
        return max(self.used(start + step / 10, 10) for step in range(int((end - start - 10) * 10) + 1))


@dataclasses.dataclass
class Call:
    began: float
    took: float
    is_served: bool


class Fleet:
    def __init__(self, args: argparse.Namespace, mode: str, provider: Provider, stack: contextlib.AsyncExitStack):
        self.args, self.mode, self.provider, self.stack = args, mode, provider, stack
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self.proxies: list[Proxy] = []
        self.callers: list[asyncio.Task[None]] = []
        self.calls: list[Call] = []
        self.is_calling = True

    async def add_process(self) -> int:
        """Starts one, and gives its port."""
        if self.mode == "litellm":
            return await self.add_litellm()
        link = StoreLink(self.args.store or str(self.folder / "state.db"))
        proxy = Proxy(self.args.ballast, self.folder / str(len(self.proxies)), link, self.provider.port)
        self.proxies.append(proxy)
        self.stack.push_async_callback(proxy.kill)
        proxy.write_policy(POLICIES[self.mode])
        await link.start()
        await proxy.start()
        return proxy.port

    async def add_litellm(self) -> int:
        script = Path(__file__).with_name("fleet_litellm.py")
        arguments = map(str, (script, self.provider.port, self.args.redis, TOKENS_A_SECOND * 60))
        process = await asyncio.create_subprocess_exec(self.args.litellm, *arguments, stdout=asyncio.subprocess.PIPE)
        self.stack.push_async_callback(process.wait)
        self.stack.callback(process.kill)
        assert process.stdout
        return int(await process.stdout.readline())

    def call(self, port: int, callers: int, pause: float = 0) -> None:
        for _ in range(callers):
            self.callers.append(asyncio.create_task(self.keep_calling(port, pause, len(self.callers))))

    async def keep_calling(self, port: int, pause: float, number: int) -> None:
        """Asks again after each reply, until the end or until its proxy has gone."""
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        with contextlib.closing(writer):
            while self.is_calling:
                number += 1
                tokens = 2000 if number % 5 == 0 else 100
                body = json.dumps({"model": "gpt-4o-mini", "max_tokens": tokens, "messages": []})
                head = f"POST /v1/chat/completions HTTP/1.1\r\nhost: 127.0.0.1\r\ncontent-length: {len(body)}\r\n\r\n"
                began, reply = time.monotonic(), ""
                with contextlib.suppress(*BROKEN):
                    writer.write((head + body).encode())
                    reply, _ = await read_message(reader)
                self.calls.append(Call(began, time.monotonic() - began, reply.startswith("HTTP/1.1 200")))
                if not reply:
                    return
                await asyncio.sleep(pause if self.calls[-1].is_served else 1)

    async def finish(self) -> None:
        self.is_calling = False
        await asyncio.gather(*self.callers)


async def measure(args: argparse.Namespace, mode: str, size: int, demand: str) -> bool:
    async with contextlib.AsyncExitStack() as stack:
        provider = Provider(args.bucket, tells_quota=mode != "shared")
        await provider.start()
        fleet = Fleet(args, mode, provider, stack)
        ports = [await fleet.add_process() for _ in range(size)]
        provider.level, provider.filled_at = 0, time.monotonic()
        for port in ports:
            if demand == "equal":
                fleet.call(port, 4)
            elif port == ports[0]:
                fleet.call(port, 32)
            else:
                fleet.call(port, 1, pause=2)
        start = time.monotonic() + args.warm_up
        await asyncio.sleep(args.warm_up + args.seconds)
        await fleet.finish()
    calls = [call for call in fleet.calls if call.began >= start]
    lost, used = sum(not call.is_served for call in calls), provider.used(start, args.seconds)
    throttled = sum(at >= start and not tokens for at, tokens in provider.log) / len(calls)
    slowest = max(call.took for call in calls)
    row = f"{mode} | {size} | {demand} | {len(calls)} | {lost} | {throttled:.1%} | {used:.1%} | {slowest:.1f} s"
    print(f"| {row} |", flush=True)
    return mode == "litellm" or (lost == 0 and throttled <= 0.1 and used >= 0.9)


async def under_faults(args: argparse.Namespace) -> bool:
    async with contextlib.AsyncExitStack() as stack:
        provider = Provider(None, tells_quota=False)
        await provider.start()
        fleet, start = Fleet(args, "shared", provider, stack), time.monotonic()
        for _ in range(2):
            for _ in range(4):
                fleet.call(await fleet.add_process(), 4)
            await asyncio.sleep(10)

        outage = time.monotonic()
        links = [proxy.link for proxy in fleet.proxies]
        await asyncio.gather(*(link.cut(20, loses_data=True) for link in links[: None if args.store else 1]))
        await asyncio.sleep(15)
        lost = sum(not call.is_served for call in fleet.calls)

        killed = time.monotonic()
        await asyncio.gather(*(proxy.kill() for proxy in fleet.proxies[4:]))
        await asyncio.sleep(15)
        alone = time.monotonic()
        # A file cannot be locked against one process alone.
        if args.store:
            await links[0].cut(20, loses_data=True)
        await fleet.finish()
    peak, in_outage, after_kill = provider.peak(start, alone), provider.used(outage, 20), provider.used(killed + 5, 5)
    print(f"The most in any 10 s, while 8 proxies join, lose the store and are killed: {peak:.0%} of the limit")
    print(f"With the store down for 20 s: {in_outage:.0%}, and {lost} calls lost")
    print(f"From 5 to 10 s after half of them are killed: {after_kill:.0%}")
    one_cut_off = provider.peak(alone, alone + 20) if args.store else 0
    if args.store:
        print(f"The most in any 10 s with one of four cut off alone: {one_cut_off:.0%}")
    return peak <= 1.1 and lost == 0 and after_kill >= 0.9 and one_cut_off <= 1.35


async def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("ballast", type=Path, help="the command to run")
    parser.add_argument("--store", help="a PostgreSQL URL; without it, a SQLite file")
    parser.add_argument("--modes", nargs="+", choices=[*POLICIES, "litellm"], default=list(POLICIES))
    parser.add_argument("--sizes", nargs="+", type=int, default=[1, 4, 16])
    parser.add_argument("--demands", nargs="+", choices=["equal", "skewed"], default=["equal", "skewed"])
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--warm-up", type=float, default=0, help="seconds that are not counted")
    parser.add_argument("--bucket", type=float, default=5, help="the seconds of quota that the provider saves up")
    parser.add_argument("--litellm", metavar="PYTHON", help="a Python that has litellm and redis installed")
    parser.add_argument("--redis", metavar="PORT", type=int, help="of a Redis on 127.0.0.1, for LiteLLM")
    parser.add_argument("--faults", action="store_true")
    args = parser.parse_args()
    if "litellm" in args.modes and not (args.litellm and args.redis):
        parser.error("the mode litellm needs --litellm and --redis")
    if args.faults:
        return int(not await under_faults(args))
    print("| Paced by | Processes | Demand | Calls | Lost | 429s for each call | Quota used | Slowest call |")
    print("| --- " * 8 + "|")
    runs = [(mode, size, demand) for mode in args.modes for size in args.sizes for demand in args.demands]
    return int(not all([await measure(args, *run) for run in runs]))


if __name__ == "__main__":
    sys.exit(asyncio.run(main()))
