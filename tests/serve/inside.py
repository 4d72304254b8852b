"""A server in the tests' own process."""

import asyncio
import contextlib

from aiohttp.test_utils import TestClient, TestServer

from specjax.serve.app import Api
from specjax.serve.settings import ServerSettings


@contextlib.asynccontextmanager
async def serving(llm, **settings):
    api = Api(llm, ServerSettings(served_model_name="m", **settings))
    async with asyncio.timeout(600), TestClient(TestServer(api.app)) as client:

        async def post(**fields):
            response = await client.post("/v1/completions", json={"prompt": "hi"} | fields)
            return response.status, await response.text()

        yield api, client, post


async def until(condition):
    while not condition():
        await asyncio.sleep(0.01)
