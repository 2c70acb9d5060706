#!/usr/bin/env python3
"""Time `ballast proxy --threads 1` and HAProxy on one thread, in interleaved rounds of wrk.

Both retry, and keep their connections to the same nginx. A proxy has one core to itself, and wrk
and nginx share the others. Everything listens on loopback. Needs Linux, haproxy, nginx and wrk.
"""

import argparse
import contextlib
import os
import re
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

TARGET = 1.0
POLICY = 'preset = "http-api"\n'
MICROSECONDS = {"us": 1, "ms": 1e3, "s": 1e6}
HEADERS = ["Accept: application/json", "User-Agent: bench/1.0", "Authorization: Bearer 0123456789abcdef"]

NGINX = """
daemon off; master_process off; pid nginx.pid; error_log stderr;
events {{ worker_connections 4096; }}
http {{
    access_log off; keepalive_requests 1000000000; default_type application/json;
    client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
    server {{
        listen 127.0.0.1:{port};
        location / {{ return 200 '{{"city":"Oslo","celsius":4.5,"sky":"overcast"}}'; }}
        location /large {{ root .; sendfile on; }}
    }}
}}
"""

# The attempts and time limits are those of the `http-api` preset.
HAPROXY = """
global
    nbthread 1
    maxconn 2048
    noreuseport
listen proxy
    mode http
    bind 127.0.0.1:{port}
    timeout connect 5s
    timeout server 5s
    timeout client 10m
    retries 4
    retry-on all-retryable-errors
    http-reuse always
    server backend 127.0.0.1:{backend}
"""


@dataclass
class Proxy:
    """A running proxy, and its microseconds for each request in each round."""

    name: str
    pid: int
    port: int
    wall: list[float] = field(default_factory=list)
    cpu: list[float] = field(default_factory=list)
    p99: list[float] = field(default_factory=list)


def program(name: str) -> str:
    found = shutil.which(name) or shutil.which(name, path="/usr/sbin")
    return os.path.abspath(found) if found else sys.exit(f"cannot find the program {name}")


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def on_cores(cores: list[int], command: list[str]) -> list[str]:
    return ["taskset", "--cpu-list", ",".join(map(str, cores)), *command]


@contextlib.contextmanager
def server(command: list[str], cores: list[int], port: int, folder: Path) -> Iterator[int]:
    """Runs a server for the length of the block, and gives its process id once it listens."""
    # An exporter's address in the environment would turn tracing on.
    environment = {"PATH": os.environ["PATH"]}
    process = subprocess.Popen(on_cores(cores, command), cwd=folder, env=environment)
    try:
        give_up = time.monotonic() + 10
        while True:
            time.sleep(0.1)
            if process.poll() is not None or time.monotonic() > give_up:
                sys.exit(f"{command[0]} did not start")
            with contextlib.suppress(ConnectionRefusedError), socket.create_connection(("127.0.0.1", port)):
                break
        yield process.pid
    finally:
        process.kill()
        process.wait()


def cpu_seconds(pid: int) -> float:
    """User and system time, of all the process's threads."""
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def load(proxy: Proxy, cores: list[int], connections: int, seconds: int, path: str) -> tuple[float, float, float]:
    """Microseconds of wall time and of the proxy's CPU time for each request, and the 99th percentile."""
    command = [program("wrk"), "-t1", "--latency", f"-c{connections}", f"-d{seconds}s"]
    command += [f"--header={header}" for header in HEADERS]
    command += [f"http://127.0.0.1:{proxy.port}{path}"]
    before = cpu_seconds(proxy.pid)
    report = subprocess.check_output(on_cores(cores, command), text=True, timeout=seconds + 10)
    cpu = cpu_seconds(proxy.pid) - before
    count, rate = re.search(r"([1-9]\d*) requests in", report), re.search(r"Requests/sec: +([\d.]+)", report)
    p99 = re.search(r"99% +([\d.]+)(us|ms|s)", report)
    if not count or not rate or not p99 or "Non-2xx" in report or "Socket errors" in report:
        sys.exit(f"requests through {proxy.name} failed:\n{report}")
    return 1e6 / float(rate[1]), 1e6 * cpu / int(count[1]), float(p99[1]) * MICROSECONDS[p99[2]]


def ratio(ours: list[float], theirs: list[float]) -> float:
    return statistics.median(a / b for a, b in zip(ours, theirs))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ballast", nargs="+", help="a release build of the command; several are compared")
    parser.add_argument("--rounds", type=int, default=41)
    parser.add_argument("--seconds", type=int, default=1, help="for each proxy in each round")
    parser.add_argument("--connections", type=int, default=64)
    parser.add_argument("--large", action="store_true", help="replies of 1 MiB")
    parser.add_argument("--check", action="store_true", help=f"exit 1 if a ratio of time or of the 99th percentile is above {TARGET}")
    args = parser.parse_args()
    if min(args.rounds, args.seconds, args.connections) < 1:
        parser.error("--rounds, --seconds and --connections must be at least 1")
    *others, own = sorted(os.sched_getaffinity(0))
    if not others:
        sys.exit("this needs two cores")

    with contextlib.ExitStack() as running:
        folder = Path(running.enter_context(tempfile.TemporaryDirectory()))

        def start(command: list[str], cores: list[int], port: int) -> int:
            return running.enter_context(server(command, cores, port, folder))

        backend = free_port()
        path = "/large" if args.large else "/weather?city=Oslo"
        (folder / "large").write_bytes(os.urandom(1 << 20))
        (folder / "nginx.conf").write_text(NGINX.format(port=backend))
        start([program("nginx"), "-p", str(folder), "-c", "nginx.conf", "-e", "stderr"], others, backend)

        port = free_port()
        (folder / "haproxy.cfg").write_text(HAPROXY.format(port=port, backend=backend))
        haproxy = Proxy("HAProxy", start([program("haproxy"), "-db", "-f", "haproxy.cfg"], [own], port), port)

        proxies = [haproxy]
        (folder / "backend.toml").write_text(POLICY)
        for ballast in args.ballast:
            port = free_port()
            command = [program(ballast), "proxy", "backend.toml", "--threads", "1", "--admin", "127.0.0.1:0"]
            command += ["--listen", f"127.0.0.1:{port}", "--upstream", f"http://127.0.0.1:{backend}"]
            proxies.append(Proxy(ballast, start(command, [own], port), port))

        for proxy in proxies:
            load(proxy, others, args.connections, 1, path)
        for turn in range(args.rounds):
            for proxy in reversed(proxies) if turn % 2 else proxies:
                wall, cpu, p99 = load(proxy, others, args.connections, args.seconds, path)
                proxy.wall.append(wall)
                proxy.cpu.append(cpu)
                proxy.p99.append(p99)

    print(f"µs per request (and the ratio to HAProxy), median of {args.rounds} rounds\n")
    print("| Proxy | Time | Its own CPU time | 99th percentile |\n| --- | --- | --- | --- |")
    for proxy in proxies:
        pairs = [(proxy.wall, haproxy.wall), (proxy.cpu, haproxy.cpu), (proxy.p99, haproxy.p99)]
        cells = [f"{statistics.median(ours):.1f} ({ratio(ours, theirs):.2f})" for ours, theirs in pairs]
        print(f"| {proxy.name} | {' | '.join(cells)} |")
    worst = max(max(ratio(proxy.wall, haproxy.wall), ratio(proxy.p99, haproxy.p99)) for proxy in proxies)
    return int(args.check and worst > TARGET)


if __name__ == "__main__":
    sys.exit(main())
