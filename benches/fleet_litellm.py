"""One process of LiteLLM's router for fleet.py: PROVIDER_PORT REDIS_PORT TOKENS_A_MINUTE. It prints its port.

The router enforces the quota through Redis, and has the same five attempts as a policy.
"""

import asyncio
import contextlib
import importlib
import json
import logging
import os
import sys

from chaos import BROKEN, read_message

# Each of these would otherwise be fetched from the internet.
BUNDLED = ("MODEL_COST_MAP", "ANTHROPIC_BETA_HEADERS", "AUTOROUTER_PRESETS", "BLOG_POSTS", "POLICY_TEMPLATES")


async def main(provider: int, redis: int, tokens_a_minute: int) -> None:
    os.environ.clear()
    os.environ.update({f"LITELLM_LOCAL_{name}": "True" for name in BUNDLED}, LITELLM_MODE="PRODUCTION")
    logging.disable()
    litellm = importlib.import_module("litellm")
    vars(litellm).update(telemetry=False, suppress_debug_info=True)
    deployment = {"model": "openai/gpt-4o-mini", "api_key": "none", "api_base": f"http://127.0.0.1:{provider}/v1"}
    router = litellm.Router(
        model_list=[{"model_name": "gpt-4o-mini", "litellm_params": deployment | {"tpm": tokens_a_minute}}],
        redis_url=f"redis://127.0.0.1:{redis}",
        optional_pre_call_checks=["enforce_model_rate_limits"],
        num_retries=4,
    )

    async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.suppress(*BROKEN), contextlib.closing(writer):
            while True:
                _, body = await read_message(reader)
                status = 200
                try:
                    await router.acompletion(**json.loads(body) | {"messages": [{"role": "user", "content": ""}]})
                except litellm.RateLimitError:
                    status = 429
                writer.write(f"HTTP/1.1 {status} X\r\ncontent-length: 0\r\n\r\n".encode())

    server = await asyncio.start_server(serve, "127.0.0.1", 0)
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(main(*map(int, sys.argv[1:])))
