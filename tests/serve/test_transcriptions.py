"""Whisper and T5 over HTTP, through OpenAI's own client."""

import asyncio
import io
import time

import openai
import pytest

from specjax import LLM, SamplingParams
from tests.engine.test_encoder_decoder import CHIRP, FOLDERS, SMALL
from tests.media.test_audio import saved
from tests.serve.inside import serving, until
from tests.serve.test_media import client_of

FILE = "take.wav", saved(*CHIRP)


@pytest.fixture(scope="module")
def whisper():
    return LLM(FOLDERS["whisper"], **SMALL)


def test_every_format_a_stream_and_a_translation(whisper):
    expected = whisper.transcribe(FILE[1], language="de", prompt="Al", logprobs=True)

    async def run():
        async with client_of(whisper) as (client, _):

            def ask(**options):
                return client.audio.transcriptions.create(model="m", file=FILE, language="de", prompt="Al", **options)

            assert (await ask()).text == expected.text != ""
            for kind in ("text", "srt", "vtt"):
                assert await ask(response_format=kind) == expected.formatted(kind)
            verbose = await ask(response_format="verbose_json", timestamp_granularities=["segment"])
            openai.types.audio.TranscriptionVerbose.model_validate(verbose.model_dump())
            assert [each.end for each in verbose.segments] == [each.end for each in expected.segments]
            *deltas, done = [event async for event in await ask(stream=True)]
            assert "".join(each.delta for each in deltas) == done.text == expected.text
            return (await client.audio.translations.create(model="m", file=FILE)).text

    assert asyncio.run(run()) == whisper.transcribe(FILE[1], task="translate").text


def test_refusals(whisper):
    async def run():
        async with client_of(whisper, max_audio_seconds=1, max_body_bytes=1, max_media_bytes=60_000) as (client, raw):
            for options, status, cause in [
                ({}, 400, r"lasts 1\.5 seconds, and the limit is 1"),
                ({"stream": True}, 400, "the limit is 1"),
                ({"file": ("a.wav", b"text")}, 400, "not a WAV"),
                ({"file": ("a.wav", bytes(70_000))}, 413, "over the limit"),
                ({"language": "xx"}, 400, "no language"),
                ({"temperature": "warm"}, 400, "must be a number"),
                ({"temperature": "nan"}, 400, "temperature"),
                ({"timestamp_granularities": ["word"]}, 400, "must be segment"),
                ({"include": ["logprobs"]}, 400, "not supported"),
                ({"model": "other"}, 404, "does not exist"),
            ]:
                with pytest.raises(openai.APIStatusError, match=f"{status}.*{cause}"):
                    await client.audio.transcriptions.create(**{"model": "m", "file": FILE} | options)
            for kind in ("application/json", "multipart/form-data", "multipart/form-data; boundary=b"):
                headers = {"Content-Type": kind}
                assert (await raw.post("/v1/audio/transcriptions", data=b"--b\r\n{}", headers=headers)).status == 400

    asyncio.run(run())


def test_a_client_that_leaves_frees_the_engine_and_a_shutdown_is_a_503(whisper, monkeypatch):
    monkeypatch.setattr(whisper._scheduler, "step", lambda: time.sleep(0.01))

    async def run():
        async with serving(whisper) as (api, raw, _):

            async def started():
                task = asyncio.create_task(raw.post("/v1/audio/transcriptions", data={"file": io.BytesIO(FILE[1])}))
                await until(lambda: whisper.metrics().waiting)
                return task

            (await started()).cancel()
            await until(lambda: not whisper.metrics().waiting and not len(api.gateway))
            task = await started()
            api.gateway.close()
            assert (await task).status == 503

    asyncio.run(run())


def test_a_completion_of_t5_answers_its_prompt():
    llm = LLM(FOLDERS["flan-t5"], **SMALL)
    [expected] = llm.generate("Hello", SamplingParams(seed=1, max_tokens=12))

    async def run():
        async with client_of(llm) as (client, _):
            reply = await client.completions.create(model="m", prompt="Hello", seed=1, max_tokens=12)
            assert (reply.choices[0].text, reply.usage.prompt_tokens) == (expected.text, 5)
            with pytest.raises(openai.BadRequestError, match="Only a Whisper model"):
                await client.audio.transcriptions.create(model="m", file=FILE)

    asyncio.run(run())
