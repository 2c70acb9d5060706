"""Python's own clients through the proxy. Arguments: the ballast command, a test's name, and that test's arguments."""

import contextlib
import http.server
import json
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

QUICK = "retry.base_delay = '1ms'\nbreaker.enabled = false\ntimeout.attempt = '100s'\n"


@contextlib.contextmanager
def proxy(policy, upstream, *flags):
    Path("api.toml").write_text(policy)
    command = [sys.argv[1], "proxy", "api.toml", "--listen", "127.0.0.1:0", "--upstream", upstream, *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            line = process.stderr.readline()
            assert line.startswith("listening on http://"), line
            yield line.split()[2].removeprefix("http://")
        finally:
            process.kill()


class Scripted(http.server.ThreadingHTTPServer):
    """Gives each request the next of `replies`; the last one repeats."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Replier)
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def play(self, *replies):
        self.replies, self.paths = replies, []


class Replier(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        self.rfile.read(int(self.headers.get("content-length", 0)))
        self.server.paths.append(self.path)
        status, kind, body = self.server.replies[min(len(self.server.paths), len(self.server.replies)) - 1]
        self.send_response(status)
        self.send_header("content-type", kind)
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body.encode())

    do_GET = do_POST

    def log_message(self, *_):
        pass


def raised(kind, call):
    try:
        call()
    except kind as error:
        return error
    raise AssertionError(f"no {kind.__name__}")


def same(got, wanted):
    assert got == wanted, f"got {got!r:.200}, wanted {wanted!r:.200}"


def test_openai():
    import openai

    def failure(status, code):
        return status, "application/json", json.dumps({"error": {"message": "no", "type": code, "code": code}})

    def event(word):
        return f"data: {json.dumps({'choices': [{'index': 0, 'delta': {'content': word}}]})}\n\n"

    server = Scripted()
    with proxy("repeat = 'safe'\n" + QUICK, server.url + "/v1") as address:
        client = openai.OpenAI(base_url=f"http://{address}", api_key="test")
        same(client.max_retries, 2)

        def ask(**options):
            return client.chat.completions.create(model="m", messages=[{"role": "user", "content": "hi"}], **options)

        server.play(failure(503, "server_error"), (200, "text/event-stream", event("a") + event("b") + "data: [DONE]\n\n"))
        same([chunk.choices[0].delta.content for chunk in ask(stream=True)], ["a", "b"])
        same(server.paths, ["/v1/chat/completions"] * 2)

        server.play(failure(503, "server_error"))
        raised(openai.InternalServerError, ask)
        same(len(server.paths), 5)

        server.play(failure(429, "insufficient_quota"))
        raised(openai.RateLimitError, ask)
        same(len(server.paths), 1)


def test_boto3(minio, access_key, secret_key, bucket):
    import boto3
    from botocore.config import Config
    from botocore.exceptions import ClientError

    def s3(address, **retries):
        config = Config(retries=retries, s3={"addressing_style": "path"})
        return boto3.client("s3", "us-east-1", endpoint_url=f"http://{address}", config=config,
                            aws_access_key_id=access_key, aws_secret_access_key=secret_key)

    with proxy(QUICK, minio, "--preserve-host") as address:
        client, key, data = s3(address), "a folder/ü+1", bytes(range(256)) * 8192
        client.put_object(Bucket=bucket, Key=key, Body=data)
        same(client.get_object(Bucket=bucket, Key=key)["Body"].read(), data)
        missing = raised(ClientError, lambda: client.put_object(Bucket="missing", Key=key, Body=data))
        same(missing.response["Error"]["Code"], "NoSuchBucket")

    server = Scripted()
    with proxy(QUICK, server.url) as address:
        # The proxy retries only the first of boto3's own tries.
        for retries, requests in ({"mode": "standard"}, 5 + 2), ({"total_max_attempts": 1}, 5):
            server.play((503, "application/xml", "<Error><Code>SlowDown</Code></Error>"))
            raised(ClientError, lambda: s3(address, **retries).get_object(Bucket=bucket, Key="k"))
            same(len(server.paths), requests)


def test_grpcio():
    import grpc

    calls = []

    def unavailable(_, context):
        calls.append(time.monotonic())
        context.abort(grpc.StatusCode.UNAVAILABLE, "down")

    def stall(request, context):
        ended = threading.Event()
        context.add_callback(ended.set)
        yield request
        ended.wait(60)

    server = grpc.server(ThreadPoolExecutor(4))
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("test.Api", {
        "Echo": grpc.stream_stream_rpc_method_handler(lambda requests, _: requests),
        "Down": grpc.unary_unary_rpc_method_handler(unavailable),
        "Stall": grpc.unary_stream_rpc_method_handler(stall),
    })])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    retry = {"maxAttempts": 4, "initialBackoff": "0.01s", "maxBackoff": "0.01s", "backoffMultiplier": 1,
             "retryableStatusCodes": ["UNAVAILABLE"]}
    options = [("grpc.service_config", json.dumps({"methodConfig": [{"name": [{}], "retryPolicy": retry}]}))]
    idle = "[operations.stall]\nmatch.path = '/test.Api/Stall'\ntimeout.idle = '300ms'\n"

    with grpc.insecure_channel(f"127.0.0.1:{port}", options) as direct:
        raised(grpc.RpcError, lambda: direct.unary_unary("/test.Api/Down")(b""))
        same(len(calls), 4)
    with proxy("repeat = 'safe'\n" + QUICK + idle, f"http://127.0.0.1:{port}") as address, \
            grpc.insecure_channel(address, options) as channel:
        messages = [b"one", bytes(3 << 20), b"three"]
        same(list(channel.stream_stream("/test.Api/Echo")(iter(messages))), messages)

        calls.clear()
        down = raised(grpc.RpcError, lambda: channel.unary_unary("/test.Api/Down")(b""))
        same((down.code(), len(calls)), (grpc.StatusCode.UNAVAILABLE, 5))

        stalled = raised(grpc.RpcError, lambda: list(channel.unary_stream("/test.Api/Stall")(b"first")))
        same(stalled.code(), grpc.StatusCode.DEADLINE_EXCEEDED)
    server.stop(0).wait()


def test_websockets():
    from websockets.exceptions import ConnectionClosed, InvalidStatus
    from websockets.sync.client import connect
    from websockets.sync.server import serve

    handshakes = []

    def admit(connection, request):
        handshakes.append(request.path)
        if request.path == "/private":
            return connection.respond(403, "no")
        return connection.respond(503, "soon") if len(handshakes) < 3 else None

    def echo(connection):
        for message in connection:
            connection.close(4001, "bye") if message == "close" else connection.send(message)

    with serve(echo, "127.0.0.1", 0, process_request=admit, subprotocols=["chat"], max_size=None) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        with proxy(QUICK, f"http://127.0.0.1:{server.socket.getsockname()[1]}") as address:
            with connect(f"ws://{address}/room", subprotocols=["chat"], max_size=None, proxy=None) as socket:
                same((socket.subprotocol, socket.response.headers["ballast-attempts"]), ("chat", "3"))
                for message in "héllo", bytes(range(256)) * 8192:
                    socket.send(message)
                    same(socket.recv(60), message)
                assert socket.ping().wait(60)
                socket.send("close")
                same(raised(ConnectionClosed, lambda: socket.recv(60)).rcvd.code, 4001)
            refused = raised(InvalidStatus, lambda: connect(f"ws://{address}/private", proxy=None).__enter__())
            same(refused.response.status_code, 403)


def test_rclone(rclone):
    Path("files").mkdir()
    Path("files/old name").write_text("kept")
    serve = [rclone, "serve", "webdav", "files", "--addr", "127.0.0.1:0", "--config", ""]
    with subprocess.Popen(serve, stderr=subprocess.PIPE, text=True) as server:
        try:
            started = next(line for line in server.stderr if "http://" in line)
            with proxy("", started[started.index("http://") :].strip("/]\n")) as address:
                client = [rclone, "--webdav-url", f"http://{address}", "--config", "", "--retries", "1", "--verbose"]
                for command, old, new in ("moveto", "old name", "folder/new name"), ("copyto", "folder/new name", "copy"):
                    done = subprocess.run([*client, command, f":webdav:{old}", f":webdav:{new}"], capture_output=True, text=True)
                    assert done.returncode == 0 and "server-side" in done.stderr, done.stderr
        finally:
            server.kill()
    files = {str(path): path.read_text() for path in Path("files").rglob("*") if path.is_file()}
    same(files, {"files/folder/new name": "kept", "files/copy": "kept"})


globals()[f"test_{sys.argv[2]}"](*sys.argv[3:])
