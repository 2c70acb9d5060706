#!/usr/bin/env python3
"""Measure the CPU time of `ballast proxy --threads 1` beside HAProxy, nginx and a bare hyper pass-through.

Each proxy has one thread on a core of its own, and keeps its connections to the same backend. The load and the backend
share the other cores. Everything listens on loopback. Needs Linux, haproxy, nginx, h2load and openssl.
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
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

PEERS = ("HAProxy", "nginx")
FLOOR = "bare hyper"
# Where the floor itself misses a row's target, ours may cost this much of the floor.
OVER_FLOOR = 1.1
HEADERS = ["accept: application/json", "authorization: Bearer 0123456789abcdef"]

STREAMS, EVENTS_IN_STREAM, SECONDS_BETWEEN_EVENTS = 64, 200, 0.005
EVENT = b'data: {"id":"1","object":"chat.completion.chunk","choices":[{"index":0,"delta":{"content":" word"}}]}\n\n'


@dataclass(frozen=True)
class Row:
    """One kind of traffic."""

    path: str = "/weather?city=Oslo"
    requests: int = 20_000
    connections: int = 64
    body: str | None = None
    status: int = 200
    http2: bool = False
    tls: bool = False
    replicas: int = 1
    is_stream: bool = False
    target: float = 1.0


ROWS = {
    "get": Row(),
    "one-connection": Row(requests=8_000, connections=1),
    "post-8k": Row("/v1/embeddings", 15_000, body='{"model":"m","input":"' + "word " * 1_600 + '"}'),
    "http2": Row(connections=4, http2=True),
    "tls": Row(requests=15_000, tls=True),
    "replicas": Row(replicas=3),
    "404": Row("/missing", status=404),
    "64k": Row("/files/64k", 6_000, 16),
    "1m": Row("/files/1m", 600, 16, target=0.5),
    "tokens": Row("/v1/chat/completions", STREAMS, STREAMS, '{"model":"m","stream":true}', is_stream=True),
}

NGINX = """
daemon off; master_process off; pid {port}.pid; error_log stderr;
events {{ worker_connections 4096; }}
http {{
    access_log off; keepalive_requests 1000000000; default_type application/json; client_body_buffer_size 64k;
    client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
    {servers}
}}
"""

NGINX_BACKEND = """
server {{
    {listen}
    location / {{ return 200 '{{"city":"Oslo","celsius":4.5,"sky":"overcast"}}'; }}
    location /missing {{ return 404 '{{"error":"no such city"}}'; }}
    location /files {{ root .; sendfile on; }}
}}
"""

NGINX_PROXY = """
upstream backend {{ least_conn; {servers} keepalive 256; keepalive_requests 1000000000; }}
server {{
    listen 127.0.0.1:{port} {protocol}; ssl_certificate tls.pem; ssl_certificate_key tls.pem;
    location / {{
        proxy_pass http://backend; proxy_http_version 1.1; proxy_set_header Connection '';
        proxy_buffer_size 64k; proxy_buffers 16 64k; proxy_max_temp_file_size 0;
    }}
}}
"""

# The attempts and time limits are those of the `http-api` preset. Without `resolvers`, HAProxy opens a socket to the
# system's DNS server.
HAPROXY = """
global
    nbthread 1
    maxconn 2048
    noreuseport
resolvers default
    nameserver none 127.0.0.1:{port}
listen proxy
    mode http
    bind 127.0.0.1:{port} {tls}
    timeout connect 5s
    timeout server 5s
    timeout client 10m
    retries 4
    retry-on all-retryable-errors
    http-reuse always
    balance leastconn
    {streaming}
{servers}
"""


@dataclass
class Proxy:
    """A running proxy, and its CPU time in each round, in microseconds for each request or event."""

    pid: int
    port: int
    times: list[float] = field(default_factory=list)


def program(name: str) -> str:
    found = shutil.which(name) or shutil.which(name, path="/usr/sbin")
    return os.path.abspath(found) if found else sys.exit(f"cannot find the program {name}")


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def set_core_aside() -> int:
    """Keeps this process and its children off one core, and gives that core."""
    *others, own = sorted(os.sched_getaffinity(0))
    if not others:
        sys.exit("this needs two cores")
    os.sched_setaffinity(0, others)
    return own


def cpu_microseconds(pid: int) -> float:
    """User and system time, of all the process's threads."""
    return sum(int(stat.read_text().split()[0]) for stat in Path(f"/proc/{pid}/task").glob("*/schedstat")) / 1e3


def stream_tokens(listener: socket.socket) -> None:
    """Answers each round's requests together, slowly enough that every event passes the proxy by itself."""
    head = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n"
    head += b"transfer-encoding: chunked\r\nconnection: close\r\n\r\n"
    while True:
        with contextlib.ExitStack() as connections:
            streams = [connections.enter_context(listener.accept()[0]) for _ in range(STREAMS)]
            for stream in streams:
                stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                while (received := stream.recv(1 << 16)) and not received.endswith(b"}"):
                    pass
            for piece in [head, *[b"%x\r\n%s\r\n" % (len(EVENT), EVENT)] * EVENTS_IN_STREAM, b"0\r\n\r\n"]:
                for stream in streams:
                    stream.sendall(piece)
                time.sleep(SECONDS_BETWEEN_EVENTS)


class Bench:
    """The backends, and the proxies that are put before them."""

    def __init__(self, folder: Path, running: contextlib.ExitStack, core: int) -> None:
        self.folder, self.core = folder, core
        (folder / "files").mkdir()
        (folder / "files/64k").write_bytes(os.urandom(64 << 10))
        (folder / "files/1m").write_bytes(os.urandom(1 << 20))
        certify = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=localhost -keyout - -out -"
        pem = subprocess.run([program("openssl"), *certify.split()], check=True, capture_output=True).stdout
        (folder / "tls.pem").write_bytes(pem)

        self.replicas = [free_port() for _ in range(3)]
        backend = NGINX_BACKEND.format(listen=" ".join(f"listen 127.0.0.1:{port};" for port in self.replicas))
        running.enter_context(self.serve(self.nginx(self.replicas[0], backend), self.replicas[0]))
        listener = socket.create_server(("127.0.0.1", 0), backlog=STREAMS)
        self.model_server: int = listener.getsockname()[1]
        threading.Thread(target=stream_tokens, args=[listener], daemon=True).start()

    @contextlib.contextmanager
    def serve(self, command: list[str], port: int) -> Iterator[Proxy]:
        """Runs a server for the length of the block, which starts once it listens."""
        # An exporter's address in the environment would turn tracing on.
        process = subprocess.Popen(
            command, cwd=self.folder, env={"PATH": os.environ["PATH"]}, stderr=subprocess.DEVNULL
        )
        try:
            give_up = time.monotonic() + 10
            while True:
                time.sleep(0.1)
                if process.poll() is not None or time.monotonic() > give_up:
                    sys.exit(f"this did not start: {' '.join(command)}")
                with contextlib.suppress(ConnectionRefusedError), socket.create_connection(("127.0.0.1", port)):
                    break
            yield Proxy(process.pid, port)
        finally:
            process.kill()
            process.wait()

    def nginx(self, port: int, servers: str) -> list[str]:
        (self.folder / f"{port}.conf").write_text(NGINX.format(port=port, servers=servers))
        return [program("nginx"), "-p", str(self.folder), "-c", f"{port}.conf", "-e", "stderr"]

    def start(self, name: str, row: Row, floor: Path) -> contextlib.AbstractContextManager[Proxy]:
        """Starts a peer, the floor, or the `ballast` at the path `name`."""
        port = free_port()
        ports = [self.model_server] if row.is_stream else self.replicas[: row.replicas]
        upstreams = [f"127.0.0.1:{each}" for each in ports]
        if name == "HAProxy":
            servers = "\n".join(f"    server s{number} {upstream}" for number, upstream in enumerate(upstreams))
            tls, streaming = "ssl crt tls.pem" * row.tls, "option http-no-delay" * row.is_stream
            (self.folder / "haproxy.cfg").write_text(
                HAPROXY.format(port=port, servers=servers, tls=tls, streaming=streaming)
            )
            command = [program("haproxy"), "-db", "-f", "haproxy.cfg"]
        elif name == "nginx":
            servers = " ".join(f"server {upstream};" for upstream in upstreams)
            protocol = "ssl" * row.tls + "http2" * row.http2
            command = self.nginx(port, NGINX_PROXY.format(port=port, servers=servers, protocol=protocol))
        elif name == FLOOR:
            command = ["env", *["TLS_PEM=tls.pem"] * row.tls, program(str(floor)), f"127.0.0.1:{port}", *upstreams]
        else:
            policy = f'preset = "{"model" if row.is_stream else "http-api"}"\n'
            command = self.ballast(name, port, policy, upstreams) + ["--tls-cert=tls.pem"] * row.tls
        return self.serve_alone(command, port)

    def ballast(self, build: str, port: int, policy: str, upstreams: list[str]) -> list[str]:
        (self.folder / f"p{port}.toml").write_text(policy)
        command = [program(build), "proxy", f"p{port}.toml", "--threads=1", "--admin=127.0.0.1:0"]
        return [*command, f"--listen=127.0.0.1:{port}", *(f"--upstream=http://{upstream}" for upstream in upstreams)]

    def serve_alone(self, command: list[str], port: int) -> contextlib.AbstractContextManager[Proxy]:
        """Runs a proxy on the core that nothing else uses."""
        return self.serve(["taskset", "--cpu-list", str(self.core), *command], port)

    def load(self, name: str, proxy: Proxy, row: Row) -> float:
        """Sends one round, and gives the proxy's CPU time for each request or event."""
        command = [program("h2load"), f"-n{row.requests}", f"-c{row.connections}", "-m16" if row.http2 else "--h1"]
        command += [f"--header={header}" for header in HEADERS]
        if row.body:
            (self.folder / "body.json").write_text(row.body)
            command += ["--data=body.json", "--header=content-type: application/json"]
        command += [f"{'https' if row.tls else 'http'}://127.0.0.1:{proxy.port}{row.path}"]
        before = cpu_microseconds(proxy.pid)
        report = subprocess.check_output(command, cwd=self.folder, text=True, timeout=120)
        spent = cpu_microseconds(proxy.pid) - before
        count = row.requests * (EVENTS_IN_STREAM if row.is_stream else 1)
        is_whole = not row.is_stream or f"({count * len(EVENT)}) data" in report
        if not is_whole or not re.search(rf"\b{row.requests} {row.status // 100}xx", report):
            sys.exit(f"requests through {name} failed:\n{report}")
        return spent / count


def ratio(ours: Proxy, others: list[Proxy]) -> float:
    """The median over the rounds, each against whichever of the others was cheapest in it."""
    rounds = zip(ours.times, *(other.times for other in others), strict=True)
    return float(statistics.median(own / min(theirs) for own, *theirs in rounds))


def measure(bench: Bench, row: Row, builds: list[str], floor: Path, rounds: int) -> tuple[list[str], bool]:
    """The row's cells, and whether the last build meets its target."""
    with contextlib.ExitStack() as running:
        others = ["HAProxy", FLOOR] if row.is_stream else [*PEERS, FLOOR]
        proxies = {name: running.enter_context(bench.start(name, row, floor)) for name in others + builds}
        for name, proxy in proxies.items():
            bench.load(name, proxy, row)
        for turn in range(rounds):
            for name, proxy in reversed(proxies.items()) if turn % 2 else proxies.items():
                proxy.times.append(bench.load(name, proxy, row))

    def cell(name: str, against: list[Proxy]) -> str:
        if name not in proxies:
            return ""
        median = f"{statistics.median(proxies[name].times):.1f}"
        return f"{median} ({ratio(proxies[name], against):.2f})" if against else median

    peers = [proxies[name] for name in PEERS if name in proxies]
    cells = [*(cell(name, []) for name in PEERS), cell(FLOOR, peers)]
    of_floor = ratio(proxies[FLOOR], peers)
    allowed = of_floor * OVER_FLOOR if of_floor > row.target else row.target
    return cells + [cell(build, peers) for build in builds], ratio(proxies[builds[-1]], peers) <= allowed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ballast", nargs="+", help="a release build of the command; several are compared")
    parser.add_argument(
        "--floor", type=Path, help="a release build of ballast-floor [default: beside the last ballast]"
    )
    parser.add_argument("--row", action="append", choices=ROWS, help="only this kind of traffic; may be repeated")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--check", action="store_true", help="exit 1 if the last ballast misses a target")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    own = set_core_aside()
    floor = args.floor or Path(args.ballast[-1]).with_name("ballast-floor")

    print(f"µs of CPU for each request or event, and the ratio to the cheaper peer. Medians of {args.rounds} rounds.")
    print()
    columns = ["Traffic", *PEERS, FLOOR, *args.ballast, "Target"]
    print(f"| {' | '.join(columns)} |\n|{' --- |' * len(columns)}")
    has_missed = False
    with contextlib.ExitStack() as running:
        bench = Bench(Path(running.enter_context(tempfile.TemporaryDirectory())), running, own)
        for name in args.row or ROWS:
            cells, is_met = measure(bench, ROWS[name], args.ballast, floor, args.rounds)
            print(f"| {name} | {' | '.join(cells)} | {'met' if is_met else 'missed'} |", flush=True)
            has_missed |= not is_met
    return int(args.check and has_missed)


if __name__ == "__main__":
    sys.exit(main())
