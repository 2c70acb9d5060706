#!/usr/bin/env python3
"""Measure the throughput of `ballast proxy --threads 1` with a feature, against the same traffic without it.

The proxy and its SQLite store have one core, and the load and the backend share the others. The store is under $TMPDIR.
Everything listens on loopback. Needs Linux, nginx, wrk and openssl.
"""

import argparse
import contextlib
import re
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from dataclasses import dataclass
from pathlib import Path

from proxy import Bench, Proxy, cpu_microseconds, free_port, program, set_core_aside

CONNECTIONS, SUBJECTS = 64, 100

# Each request has a key of its own, and the subjects take turns.
SCRIPT = """
local sent = 0
function request()
    sent = sent + 1
    local headers = {{ accept = "application/json", authorization = "Bearer 0123456789abcdef", {headers} }}
    return wrk.format("{method}", "{path}", headers, {body})
end
"""


@dataclass(frozen=True)
class Feature:
    """What turns a feature on. The proxy without it gets the same requests."""

    policy: str = ""
    flags: tuple[str, ...] = ()
    headers: str = ""
    path: str = "/weather?city=Oslo"
    # With a body, the requests are POSTs.
    body: str | None = None
    reads_status: bool = False
    target: float | None = None


FEATURES = {
    "access-log": Feature(flags=("--access-log=access.log",), target=0.9),
    "consent": Feature(
        'governance.require = ["consent"]', headers=f'["ballast-subject"] = "person-" .. sent % {SUBJECTS}', target=0.7
    ),
    "durable-key": Feature(
        'idempotency.scope = "none"',
        headers='["idempotency-key"] = math.random(2^30) .. "-{round}-" .. sent',
        body='{"amount":5}',
        target=0.5,
    ),
    "token-limit": Feature(
        'limit = { max_tokens = "1000000000/s", burst = 1000 }',
        path="/v1/embeddings",
        body='{"model":"m","input":"a few words"}',
    ),
    "shared-quota": Feature("limit.max_rate = 1000000\nlimit.shared = true"),
    "status-page": Feature(reads_status=True),
}


def load(bench: Bench, proxy: Proxy, feature: Feature, seconds: int) -> tuple[float, float]:
    """Sends one round, and gives the requests a second and the proxy's CPU time for each."""
    method, body = ("POST", f"'{feature.body}'") if feature.body else ("GET", "nil")
    headers = feature.headers.format(round=time.time_ns())
    script = SCRIPT.format(headers=headers, method=method, path=feature.path, body=body)
    (bench.folder / "load.lua").write_text(script)
    command = [program("wrk"), "-t1", f"-c{CONNECTIONS}", f"-d{seconds}s", "-sload.lua"]
    before = cpu_microseconds(proxy.pid)
    report = subprocess.check_output([*command, f"http://127.0.0.1:{proxy.port}"], cwd=bench.folder, text=True)
    spent = cpu_microseconds(proxy.pid) - before
    found = re.search(r"(\d+) requests in.*Requests/sec: *([\d.]+)", report, re.DOTALL)
    if not found or "Non-2xx" in report or "Socket errors" in report:
        sys.exit(f"requests failed:\n{report}")
    return float(found[2]), spent / int(found[1])


def read_status(port: int, stop: threading.Event) -> None:
    """Loads the status page ten times a second, far more often than a browser does."""
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    while not stop.wait(0.1):
        with direct.open(f"http://127.0.0.1:{port}/") as page:
            page.read()


def measure(bench: Bench, feature: Feature, build: str, rounds: int, seconds: int) -> list[float]:
    """The medians of the rate and the CPU time without the feature and with it, and of the rates' ratios."""
    with contextlib.ExitStack() as running:
        store = f"--store={running.enter_context(tempfile.TemporaryDirectory(dir=bench.folder))}/state.db"
        for number in range(SUBJECTS if "consent" in feature.policy else 0):
            grant = [program(build), "consent", "grant", f"person-{number}", store]
            subprocess.run(grant, check=True, capture_output=True)
        proxies, admin = [], free_port()
        for each in (Feature(), feature):
            port, policy = free_port(), f'preset = "http-api"\n{each.policy}\n'
            command = bench.ballast(build, port, policy, [f"127.0.0.1:{bench.replicas[0]}"])
            if each.reads_status:
                command[command.index("--admin=127.0.0.1:0")] = f"--admin=127.0.0.1:{admin}"
            proxies.append(running.enter_context(bench.serve_alone([*command, store, *each.flags], port)))

        samples = []
        for _ in range(rounds):
            without = load(bench, proxies[0], feature, seconds)
            stop = threading.Event()
            if feature.reads_status:
                threading.Thread(target=read_status, args=[admin, stop], daemon=True).start()
            with_it = load(bench, proxies[1], feature, seconds)
            stop.set()
            samples.append((*without, *with_it, with_it[0] / without[0]))
    return [statistics.median(column) for column in zip(*samples, strict=True)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ballast", help="a release build of the command")
    parser.add_argument("--row", action="append", choices=FEATURES, help="only this feature; may be repeated")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=int, default=2, help="the length of each load")
    parser.add_argument("--check", action="store_true", help="exit 1 if a target is missed")
    args = parser.parse_args()
    if min(args.rounds, args.seconds) < 1:
        parser.error("--rounds and --seconds must be at least 1")
    own = set_core_aside()

    print(f"Requests a second, and µs of CPU for each. Medians of {args.rounds} rounds.\n")
    print("| Feature | Without | With | Ratio | Target |\n| --- | --- | --- | --- | --- |")
    has_missed = False
    with contextlib.ExitStack() as running:
        bench = Bench(Path(running.enter_context(tempfile.TemporaryDirectory())), running, own)
        for name in args.row or FEATURES:
            feature = FEATURES[name]
            plain, plain_cpu, rate, cpu, ratio = measure(bench, feature, args.ballast, args.rounds, args.seconds)
            is_met = ratio >= (feature.target or 0)
            verdict = f"{feature.target}, {'met' if is_met else 'missed'}" if feature.target else ""
            cells = [name, f"{plain:,.0f} ({plain_cpu:.1f})", f"{rate:,.0f} ({cpu:.1f})", f"{ratio:.2f}", verdict]
            print(f"| {' | '.join(cells)} |", flush=True)
            has_missed |= not is_met
    return int(args.check and has_missed)


if __name__ == "__main__":
    sys.exit(main())
