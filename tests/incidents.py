#!/usr/bin/env python3
"""Stages six incidents behind the proxy, and checks that `ballast status` names the cause of each."""

import argparse
import contextlib
import http.client
import itertools
import json
import os
import re
import socket
import socketserver
import subprocess
import tempfile
import threading
import time
import urllib.parse
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

PATIENCE = 120
CHAT = json.dumps({"model": "m", "max_tokens": 10, "messages": []})


class Listener(ThreadingHTTPServer):
    """A server on loopback that can die with all of its connections."""

    request_queue_size = 512

    def __init__(self, handler):
        super().__init__(("127.0.0.1", 0), handler)
        self.node = f"127.0.0.1:{self.server_port}"
        self.url = f"http://{self.node}"
        self.connections = []
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def process_request(self, request, client_address):
        self.connections.append(request)
        super().process_request(request, client_address)

    def handle_error(self, request, client_address):
        """Callers hang up in every incident."""

    def die(self):
        self.shutdown()
        self.socket.close()
        for connection in self.connections:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)


def healthy():
    time.sleep(0.01)
    return 200, {}


def upstream(answer=healthy):
    """Its `answer` gives each reply's status and JSON body, and can be replaced."""

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        wbufsize = -1

        def do_GET(self):
            self.rfile.read(int(self.headers.get("content-length", 0)))
            status, document = server.answer()
            body = json.dumps(document).encode()
            self.send_response_only(status)
            self.send_header("content-type", "application/json")
            self.send_header("content-length", len(body))
            self.end_headers()
            self.wfile.write(body)

        do_POST = do_GET

    server = Listener(Handler)
    server.answer = answer
    return server


def relay(address):
    def pump(source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                sink.sendall(data)

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection(address) as far:
                threading.Thread(target=pump, args=(far, self.request), daemon=True).start()
                pump(self.request, far)

    return Listener(Handler)


class Stage:
    """One proxy, and its callers."""

    def __init__(self, options, cleanup):
        self.options, self.cleanup = options, cleanup
        self.folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        self.env = {name: value for name, value in os.environ.items() if not name.startswith(("BALLAST_", "OTEL_"))}
        self.over = threading.Event()

    def start(self, service, policy, *flags):
        (self.folder / f"{service}.toml").write_text(policy)
        self.log = self.folder / "log"
        command = [self.options.ballast, "proxy", f"{service}.toml", "--listen=127.0.0.1:0", "--admin=127.0.0.1:0"]
        with self.log.open("w") as log:
            proxy = subprocess.Popen([*command, *flags], cwd=self.folder, env=self.env, stderr=log)
        self.cleanup.callback(proxy.wait)
        self.cleanup.callback(proxy.kill)
        self.cleanup.callback(self.over.set)
        self.address, self.admin = (
            wait_for(self.log.read_text, rf"{line} on http://([\d.:]+)\s")[1] for line in ("listening", "admin")
        )

    def load(self, callers, method="GET", path="/items", body=None, keyed=False):
        def call():
            while not self.over.wait(0.1):
                headers = {"content-type": "application/json"}
                if keyed:
                    headers["idempotency-key"] = str(uuid.uuid4())
                connection = http.client.HTTPConnection(self.address)
                with contextlib.closing(connection), contextlib.suppress(OSError, http.client.HTTPException):
                    connection.request(method, path, body, headers)
                    connection.getresponse().read()

        for _ in range(callers):
            threading.Thread(target=call, daemon=True).start()

    def status(self):
        command = [self.options.ballast, "status", "--admin", self.admin]
        return subprocess.run(command, env=self.env, check=True, capture_output=True, text=True).stdout

    def be_well(self):
        wait_for(self.status, r"(?s)^Nothing is wrong.*\n  calls +[1-9]")
        time.sleep(self.options.linger)


def wait_for(read, pattern):
    deadline = time.monotonic() + PATIENCE
    while not (found := re.search(pattern, text := read())):
        assert time.monotonic() < deadline, f"{pattern!r} is not in:\n{text}"
        time.sleep(0.5)
    return found


def dead_replica(stage):
    replicas = [upstream() for _ in range(3)]
    stage.start("orders", f"endpoints.urls = {[replica.url for replica in replicas]}")
    stage.load(6)
    stage.be_well()
    replicas[1].die()
    return rf"{replicas[1].node} has been (failing|open).*: .*refused connection"


def partial_errors(stage):
    server, turns = upstream(), itertools.cycle([500, 200, 200, 500, 200])
    stage.start("catalog", "", "--upstream", server.url)
    stage.load(4)
    stage.be_well()
    server.answer = lambda: (next(turns), healthy()[1])
    return rf"{server.node} has been failing [34]\d% of attempts for .*: \d+ HTTP_500 replies"


def spent_quota(stage):
    server = upstream()
    stage.start("chat", 'preset = "model"', "--upstream", server.url)
    stage.load(2, "POST", "/v1/chat/completions", CHAT)
    stage.be_well()
    server.answer = lambda: (429, {"error": {"type": "insufficient_quota", "code": "insufficient_quota"}})
    return rf"{server.node} has been reporting spent quota or credit .*insufficient_quota"


def overload(stage):
    workers = threading.Semaphore(2)

    def work():
        came = time.monotonic()
        with workers:
            # It skips the work of a caller that has hung up.
            if time.monotonic() - came < 2:
                time.sleep(0.1)
        return 200, {}

    server = upstream(work)
    stage.start("search", 'timeout = { attempt = "2s", total = "6s" }', "--upstream", server.url)
    stage.load(1)
    stage.be_well()
    # Long enough to show what the usual load is.
    time.sleep(15)
    stage.load(130)
    return r"(?s)timeouts.*(The load has risen|learned because it is overloaded)"


def fallback_with_a_bad_key(stage):
    first, spare = upstream(), upstream(lambda: (401, {"error": {"code": "invalid_api_key"}}))
    fallback = f'[[fallback]]\nurls = ["{spare.url}"]\nheaders = {{ authorization = "Bearer old" }}'
    stage.start("assistant", f'preset = "model"\n{fallback}', "--upstream", first.url)
    stage.load(3, "POST", "/v1/chat/completions", CHAT)
    stage.be_well()
    turns = itertools.cycle([503, 200, 200, 200])
    first.answer = lambda: (next(turns), healthy()[1])
    return rf"the fallback {spare.node} has been unusable .*rejects the key"


def store_down(stage):
    url = urllib.parse.urlsplit(stage.options.postgres)
    database = relay((url.hostname, url.port))
    store = stage.options.postgres.replace(f"{url.hostname}:{url.port}", database.node)
    stage.start("payments", 'idempotency.scope = "none"', "--upstream", upstream().url, "--store", store)
    stage.load(3, "POST", "/charges", "{}", keyed=True)
    stage.be_well()
    database.die()
    return r"the store of idempotency keys has been failing"


INCIDENTS = [dead_replica, partial_errors, spent_quota, overload, fallback_with_a_bad_key, store_down]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ballast", type=os.path.abspath, help="the command")
    parser.add_argument("postgres", help="the URL of a database to keep keys in, with its port")
    parser.add_argument("--linger", type=float, default=0, help="seconds to stay healthy, and then in each incident")
    parser.add_argument("--save", type=Path, help="a folder for each incident's status and log")
    options = parser.parse_args()
    for incident in INCIDENTS:
        with contextlib.ExitStack() as cleanup:
            stage = Stage(options, cleanup)
            cause = incident(stage)
            time.sleep(options.linger)
            shown, log = wait_for(stage.status, cause).string, stage.log.read_text()
            assert log.count("\n") < 30, f"a flood of lines:\n{log}"
            print(f"== {incident.__name__}\n{shown}", flush=True)
            if options.save:
                (options.save / f"{incident.__name__}.txt").write_text(shown)
                (options.save / f"{incident.__name__}.log").write_text(log)


if __name__ == "__main__":
    main()
