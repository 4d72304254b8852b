"""Media over HTTP, through OpenAI's own client. Every URL leads into the test's own folder."""

import asyncio
import contextlib
import time

import openai
import pytest
from PIL import Image

from specjax import LLM
from specjax.errors import ConfigError
from specjax.serve.settings import ServerSettings
from tests.engine.test_media import FOLDERS, GREEDY, SMALL, data_url, golden, golden_chat, noise
from tests.serve.inside import serving


@pytest.fixture(scope="module")
def vision():
    return LLM(FOLDERS["idefics3"], **SMALL)


@contextlib.asynccontextmanager
async def client_of(llm, **settings):
    async with (
        serving(llm, **settings) as (_, raw, _),
        openai.AsyncOpenAI(base_url=str(raw.make_url("/v1")), api_key="none", max_retries=0) as client,
    ):
        yield client, raw


def ask(client, first, second, **options):
    images = [{"type": "image_url", "image_url": {"url": url}} for url in (first, second)]
    messages = [{"role": "user", "content": [images[0], {"type": "text", "text": "And in this one?"}, images[1]]}]
    options = {"temperature": 0, "max_tokens": 24, "extra_body": {"ignore_eos": True}} | options
    return client.chat.completions.create(model="m", messages=messages, **options)


def test_a_chat_with_images_gets_the_engines_answer_and_counts_their_tokens(vision, tmp_path):
    expected = golden("idefics3")
    text = vision.chat(golden_chat("idefics3"), GREEDY).text
    Image.fromarray(expected["second"]).save(file := tmp_path / "second.png")

    async def run():
        async with client_of(vision, allowed_local_media_path=tmp_path) as (client, _):
            reply = await ask(client, data_url(expected["first"]), file.as_uri())
            assert reply.choices[0].message.content == text
            assert reply.usage.prompt_tokens == len(expected["prompt"])
            stream = await ask(client, data_url(expected["first"]), data_url(expected["second"]), stream=True)
            assert "".join([chunk.choices[0].delta.content or "" async for chunk in stream]) == text
            image = {"type": "input_image", "image_url": data_url(noise(0)), "detail": "auto"}
            given = [{"role": "user", "content": [image]}]
            response = await client.responses.create(model="m", input=given, max_output_tokens=16)
            assert response.usage.input_tokens > 7 * 16

    asyncio.run(run())


@pytest.mark.slow
def test_a_photo_may_be_larger_than_a_body_of_text(vision):
    async def run():
        photo = data_url(noise(0, (200, 300, 3)))
        async with client_of(vision, max_body_bytes=1000, max_media_bytes=len(photo) + 5000) as (client, _):
            assert (await ask(client, photo, data_url(noise(1)))).usage.completion_tokens == 24
            with pytest.raises(openai.APIStatusError, match="413"):
                await ask(client, photo, photo)

    asyncio.run(run())


def test_refusals(vision, tmp_path):
    Image.fromarray(noise(0)).save(file := tmp_path / "private.png")
    good = data_url(noise(0))

    async def run():
        async with client_of(vision) as (client, raw):
            for url, options, cause in [
                (file.as_uri(), {}, r"content\[2\].*--allowed-local-media-path"),
                (str(raw.make_url("/health")), {}, "--allowed-media-domains"),
                (good[:200] + "AA", {}, "In image 2: .*damaged"),
                (good, {"extra_body": {"truncate_prompt_tokens": 10}}, "cannot cut"),
            ]:
                with pytest.raises(openai.BadRequestError, match=cause):
                    await ask(client, good, url, **options)
            chat = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": good}}]}]
            assert (await raw.post("/tokenize", json={"messages": chat})).status == 400

    asyncio.run(run())


def test_only_a_share_of_the_queue_may_hold_media(vision, monkeypatch):
    monkeypatch.setattr(vision._scheduler, "step", lambda: time.sleep(0.01))

    async def run():
        async with client_of(vision, max_queue=8) as (client, _):
            urls = data_url(noise(0)), data_url(noise(1))
            async with await ask(client, *urls, stream=True):
                with pytest.raises(openai.RateLimitError, match="1 requests with images"):
                    await ask(client, *urls)

    asyncio.run(run())


@pytest.mark.parametrize(
    "settings",
    [{"allowed_media_domains": "host"}, {"allowed_media_domains": ["a/b"]}, {"allowed_local_media_path": ""}],
)
def test_what_is_allowed_must_be_a_host_or_a_folder(settings):
    with pytest.raises(ConfigError, match="--allowed-"):
        ServerSettings(served_model_name="m", **settings)
