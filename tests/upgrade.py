#!/usr/bin/env python3
"""Check that the proxies of two releases can share one PostgreSQL, as they do during a rolling upgrade.

The older one creates the tables, so the database must have none of them. Both proxies and their
upstream listen on loopback.
"""

import argparse
import collections
import contextlib
import http.client
import http.server
import os
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

POLICY = """
idempotency.scope = 'none'
governance = { require = ['consent'], audit = 'all' }
[operations.honored]
match = { path = '/honored/*' }
idempotency.scope = 'header:x-tenant'
retry = { upstream_honors_key = true, max_attempts = 1 }
"""
RACES = 100
runs: collections.Counter[str] = collections.Counter()


class Bank(http.server.BaseHTTPRequestHandler):
    """Ignores keys, and counts how often each came. It hangs up on `/honored/lose`, and on `lost-*` keys."""

    def do_POST(self) -> None:
        key = self.headers["idempotency-key"]
        if self.headers["authorization"] == "expired":
            self.wfile.write(b"HTTP/1.0 401 Unauthorized\r\ncontent-length: 0\r\n\r\n")
            return
        runs[key] += 1
        if not key.startswith("lost") and self.path != "/honored/lose":
            time.sleep(0.01)
            self.wfile.write(b"HTTP/1.0 201 OK\r\ncontent-length: 16\r\n\r\n" + os.urandom(8).hex().encode())


class Release:
    def __init__(self, program: str, store: str, folder: str) -> None:
        self.program, self.folder, self.env = os.path.abspath(program), folder, {"BALLAST_STORE": store}

    def run(self, *args: str) -> str:
        return subprocess.check_output([self.program, *args], cwd=self.folder, env=self.env, text=True)

    @contextlib.contextmanager
    def proxy(self, upstream: int) -> Iterator[None]:
        args = f"proxy api.toml --listen 127.0.0.1:0 --upstream http://127.0.0.1:{upstream}".split()
        with tempfile.NamedTemporaryFile("r") as log, open(log.name, "a") as writer:
            process = subprocess.Popen([self.program, *args], cwd=self.folder, env=self.env, stderr=writer)
            try:
                while " for " not in (said := Path(log.name).read_text().partition("listening on http://")[2]):
                    assert process.poll() is None, log.read()
                    time.sleep(0.05)
                self.address = said.split()[0]
                yield
            finally:
                process.terminate()
            same(process.wait(40), 0)

    def pay(self, key: str, subject: str = "ann", path: str = "/pay", token: str = "t") -> tuple[int, bytes]:
        with contextlib.closing(http.client.HTTPConnection(self.address, timeout=60)) as connection:
            headers = {"idempotency-key": key, "ballast-subject": subject, "x-tenant": "acme", "authorization": token}
            connection.request("POST", path, headers=headers)
            response = connection.getresponse()
            return response.status, response.read()


def same(got: object, wanted: object) -> None:
    assert got == wanted, f"got {got!r}, wanted {wanted!r}"


def one_honors_the_others_records(first: Release, second: Release, name: str) -> None:
    first.run("consent", "grant", name)
    paid = first.pay(name, name)
    same((paid[0], second.pay(name, name)), (201, paid))
    same((first.pay(f"lost-{name}")[0], second.pay(f"lost-{name}")[0]), (502, 409))
    first.run("consent", "revoke", name)
    same(second.pay(name, name)[0], 403)
    second.run("consent", "grant", name)
    same(second.pay(name, name)[0], 410)


def a_scoped_key_is_never_sent_in_two_forms(old: Release, new: Release) -> None:
    """The newer release adds the scope to the key. The upstream would take the bare one for new work."""
    for first, second, key in (new, old, "scoped-new"), (old, new, "scoped-old"):
        before = set(runs)
        same(first.pay(key, path="/honored/lose")[0], 502)
        (sent,) = set(runs) - before
        same((sent == key, second.pay(key, path="/honored/lose")[0], runs[sent]), (first is old, 409, 1))
        same(key in second.run("keys", "list", "--state", "unknown"), True)
        # Its own release may ask again, under the same key.
        same((first.pay(key, path="/honored/lose")[0], runs.pop(sent), set(runs)), (502, 2, before))
        second.run("keys", "resolve", key, "--applied")
        same((old.pay(key, path="/honored/lose")[0], new.pay(key, path="/honored/lose")[0]), (410, 410))


def a_reused_row_keeps_nothing_of_its_last_caller(old: Release, new: Release) -> None:
    same(new.pay("reused", token="expired")[0], 401)
    paid = old.pay("reused", token="fresh")
    same((paid[0], new.pay("reused", token="fresh")), (201, paid))


def each_race_has_one_winner(old: Release, new: Release) -> None:
    with ThreadPoolExecutor(4) as pool:
        for key in (f"race-{number}" for number in range(RACES)):
            replies = set(pool.map(Release.pay, [old, new, old, new], [key] * 4))
            (result,) = (reply for reply in replies if reply[0] != 409)
            same((result[0], old.pay(key), new.pay(key)), (201, result, result))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("old", help="the older release's ballast command")
    parser.add_argument("new", help="the newer one's")
    parser.add_argument("store", help="a postgres:// URL")
    args = parser.parse_args()
    bank = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Bank)
    threading.Thread(target=bank.serve_forever, daemon=True).start()

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "api.toml").write_text(POLICY)
        old, new = Release(args.old, args.store, folder), Release(args.new, args.store, folder)
        old.run("consent", "grant", "ann")
        with contextlib.ExitStack() as proxies:
            # The older proxy has prepared its statements before the newer one upgrades the tables.
            proxies.enter_context(old.proxy(bank.server_port))
            paid = old.pay("before")
            proxies.enter_context(new.proxy(bank.server_port))
            same((old.pay("before"), new.pay("before")), (paid, paid))
            one_honors_the_others_records(old, new, "bob")
            one_honors_the_others_records(new, old, "cy")
            a_scoped_key_is_never_sent_in_two_forms(old, new)
            a_reused_row_keeps_nothing_of_its_last_caller(old, new)
            each_race_has_one_winner(old, new)
            same(old.run("audit", "verify").split(":")[-1], new.run("audit", "verify").split(":")[-1])
            new.run("audit", "prune", "--older-than", "0s")
            same(old.pay("after-pruning")[0], 201)
        # Rolling back: the older release starts again on what the newer one has used.
        with old.proxy(bank.server_port):
            same(old.pay("race-0")[0], 201)
        new.run("audit", "verify")
    same((len(runs), set(runs.values())), (RACES + 7, {1}))
    print(f"passed: each of {len(runs)} keys reached the upstream once")


if __name__ == "__main__":
    main()
