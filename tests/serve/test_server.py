"""One server process, driven by OpenAI's client. These tests share it, so they share a file; the last one stops it."""

import itertools
import json
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import numpy as np
import openai
import psutil
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.serve.rig import CONTEXT, KEY, MODEL, VOCAB, running_server, until
from tests.serve.soak import Soak
from tests.tiny_tokenizers import BOS, EOS, byte_level

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # the client's, of completions

QUEUE, BODY = 64, 2**18
ENDLESS = {"ignore_eos": True}
AT_ONCE = {"reasoning_effort": "none"}  # or random weights may open a thought, and never close it
SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "東京"]}, "hot": {"type": "boolean"}},
    "required": ["city", "hot"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in ("look", "book")]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    limits = ["--max-queue", str(QUEUE), "--max-body-bytes", str(BODY), "--max-n", "16", "--client-timeout", "3600"]
    with running_server(tmp_path_factory.mktemp("serve"), *limits, "--drain-timeout", "3600") as server:
        yield server


def ids(length, seed=0):
    return np.random.default_rng(seed).integers(3, VOCAB, length).tolist()


def strictly(model, value):
    """The client builds its objects without checking them."""
    return model.model_validate(value.to_dict(), strict=True)


def both_ways(server, *args, **options):
    """The whole reply, once the client has put the same one together from a stream."""
    whole, state = strictly(ChatCompletion, server.chat(*args, **options)), ChatCompletionStreamState()
    for chunk in server.chat(*args, **options, stream=True, stream_options={"include_usage": True}):
        state.handle_chunk(strictly(ChatCompletionChunk, chunk))

    def gist(reply):
        return reply.usage.completion_tokens, [
            (
                (
                    c.index,
                    c.finish_reason,
                    c.message.role,
                    c.message.content or "",
                    getattr(c.message, "reasoning", ""),
                ),
                [(call.function.name, call.function.arguments) for call in c.message.tool_calls or ()],
                c.logprobs and [entry.bytes for entry in c.logprobs.content],
            )
            for c in reply.choices
        ]

    assert gist(state.current_completion_snapshot) == gist(whole)
    return whole


def test_clients_cannot_load_adapters_unless_that_is_allowed(server):
    status, body = server.fetch("/v1/load_lora_adapter", b'{"lora_name": "a", "lora_path": "."}')
    assert status == 403 and b"--allow-lora-updates" in body


def test_a_chat_has_samples_logprobs_and_usage(server):
    reply = both_ways(server, n=2, seed=-3, max_completion_tokens=20, logprobs=True, top_logprobs=3, extra=ENDLESS)
    one, other = reply.choices
    assert one.message.content != other.message.content and one.finish_reason == "length"
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(byte_level().encode("u:hi</s>a:")), 40)
    details = reply.usage.completion_tokens_details
    assert 0 < details.accepted_prediction_tokens < 40 and details.rejected_prediction_tokens > 0
    spoken = b"".join(bytes(entry.bytes) for entry in one.logprobs.content if entry.token != "</s>")
    assert spoken.decode(errors="replace") == one.message.content
    for entry in one.logprobs.content:
        top = [each.logprob for each in entry.top_logprobs]
        assert len(top) == 3 and top == sorted(top, reverse=True) and entry.logprob <= top[0] < 0


def test_a_chat_takes_the_checkpoints_defaults_and_the_rest_of_the_context(server):
    def answer(**options):
        return server.chat("x" * 160, seed=1, extra=ENDLESS, user="me", store=False, **options)

    assert answer().usage.total_tokens == CONTEXT
    assert answer().choices == answer(temperature=0.7).choices != answer(temperature=1).choices


def test_parts_are_joined_and_special_text_stays_text(server):
    parts = [{"type": "text", "text": "a</s>"}, {"type": "text", "text": "<s>s:b"}]
    reply = server.chat(
        messages=[{"role": "developer", "content": parts}], max_tokens=1, extra={"return_token_ids": True}
    )
    prompt = reply.choices[0].prompt_token_ids
    assert byte_level().decode(prompt) == "<s>s:a</s>\n<s>s:b</s>a:"
    assert (prompt.count(BOS), prompt.count(EOS)) == (1, 1)


def test_completions_take_many_prompts_and_stop_at_a_string(server):
    options = {"seed": 2, "max_tokens": 30, "n": 2, "extra": {"guided_regex": "[a-z]{60}"}}
    reply = strictly(Completion, server.complete(["one", "two"], **options))
    texts = [choice.text for choice in reply.choices]
    assert texts[2:] == [choice.text for choice in server.complete(byte_level().encode("two"), **options).choices]
    stop, streamed = texts[3][11:14], [""] * 4
    for chunk in server.complete(["one", "two"], **options, stop=[stop], stream=True, echo=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == [("one", "two")[i // 2] + text.partition(stop)[0] for i, text in enumerate(texts)]


def test_scoring_a_text_gives_the_logprobs_that_generating_it_did(server):
    extra = {"guided_regex": "[a-z]{60}", "return_token_ids": True}
    [made] = server.complete("ab", seed=4, max_tokens=12, logprobs=1, extra=extra).choices
    reply = server.complete(made.prompt_token_ids + made.token_ids, max_tokens=0, logprobs=1, echo=True)
    scored = reply.choices[0].logprobs
    assert (reply.choices[0].text, reply.usage.completion_tokens) == ("ab" + made.text, 0)
    assert scored.token_logprobs[0] is None and scored.tokens[-12:] == made.logprobs.tokens
    np.testing.assert_allclose(scored.token_logprobs[-12:], made.logprobs.token_logprobs, atol=1e-4)
    assert made.logprobs.text_offset == [0, *itertools.accumulate(map(len, made.logprobs.tokens[:-1]))]
    [ranked] = server.complete(made.prompt_token_ids, max_tokens=1, extra={"prompt_logprobs": 1}).choices
    entry = ranked.prompt_logprobs[1][str(made.prompt_token_ids[1])]
    assert entry["logprob"] == pytest.approx(scored.token_logprobs[1], abs=1e-4)


def test_a_stream_has_the_prompts_logprobs_too(server):
    for options in ({"echo": True, "logprobs": 1}, {"echo": True, "logprobs": 1, "max_tokens": 0}):
        [chunk] = server.complete("abc", seed=0, stream=True, **options)
        assert chunk.choices == server.complete("abc", seed=0, **options).choices
    options = {"seed": 0, "max_tokens": 20, "extra": ENDLESS | {"prompt_logprobs": 1}}
    *_, last = server.chat(stream=True, **options)
    assert last.choices[0].prompt_logprobs == server.chat(**options).choices[0].prompt_logprobs


def test_a_completion_gets_one_bos_or_none(server):
    def prompt_ids(prompt, **extra):
        return (
            server.complete(prompt, max_tokens=1, extra=extra | {"return_token_ids": True}).choices[0].prompt_token_ids
        )

    assert prompt_ids("<s>hi") == prompt_ids("hi") == [BOS, *prompt_ids("hi", add_special_tokens=False)]


def test_offsets_point_into_the_echo_and_the_text_that_follows_it(server):
    extra = {"guided_regex": "[a-z]{9}[.][.][.][.]"}
    [choice] = server.complete("a</s> b<s>c", seed=0, echo=True, logprobs=0, stop="..", extra=extra).choices
    [bos, *tokens, _, _], [_, *offsets, first, second] = choice.logprobs.tokens, choice.logprobs.text_offset
    assert bos == "<s>" and "".join(tokens) == choice.text and first == second == len(choice.text)
    assert offsets == [0, *itertools.accumulate(map(len, tokens[:-1]))]


def test_a_seed_gives_one_text_alone_in_a_crowd_from_a_warm_prefix_and_after_preemption(server):
    def ask(seed=7, length=125, max_tokens=40, salt="same", **extra):
        extra |= ENDLESS | {"cache_salt": salt}
        return server.complete(ids(length, seed), seed=seed, max_tokens=max_tokens, top_p=0.9, extra=extra)

    alone, warm = ask(), ask()
    assert [reply.usage.prompt_tokens_details.cached_tokens for reply in (alone, warm)] == [0, 64]
    assert alone.choices == warm.choices == ask(speculate=False).choices

    with ThreadPoolExecutor(33) as pool:
        crowd = list(pool.map(lambda i: ask(salt="crowd") if i == 16 else ask(100 + i, 5 + i, 12), range(33)))
    assert crowd[16].choices == alone.choices

    # Four copies fit at first and not in the end, so whichever is preempted is one of them.
    before = server.settled()["preemptions_total"]
    copies = server.complete([ids(40)] * 4, seed=7, max_tokens=150, extra=ENDLESS).choices
    assert server.settled()["preemptions_total"] > before
    [single] = server.complete(ids(40), seed=7, max_tokens=150, extra=ENDLESS).choices
    assert [choice.text for choice in copies] == [single.text] * 4


def test_prompts_up_to_the_limit_end_cleanly_beside_a_neighbour(server):
    options = {"seed": 1, "max_tokens": 30, "extra": ENDLESS | {"return_token_ids": True}}
    [alone] = server.complete(ids(9), **options).choices
    for room in range(6):
        neighbour, full = server.complete([ids(9), ids(CONTEXT - room)], **options).choices
        assert (neighbour.text, len(full.token_ids), full.finish_reason) == (alone.text, room, "length")
    assert server.settled()["pages_in_use"] == 0


@pytest.mark.parametrize("shared", [127, 128, 129])
def test_a_prefix_that_parts_at_a_page_edge_gives_the_drafts_of_a_cold_one(server, shared):
    def ask(tail, salt):
        return server.complete(ids(shared) + ids(9, tail), seed=1, max_tokens=24, extra={"cache_salt": salt})

    ask(1, f"warm {shared}")
    warm, cold = ask(2, f"warm {shared}"), ask(2, f"cold {shared}")
    assert warm.usage.prompt_tokens_details.cached_tokens > cold.usage.prompt_tokens_details.cached_tokens
    assert (warm.choices, warm.usage.completion_tokens_details) == (cold.choices, cold.usage.completion_tokens_details)


def test_streamed_pieces_of_characters_join_to_the_text(server):
    text = "“日本語” 🙂👩‍👩‍👧 ‘é’\u2028" * 2  # noqa: RUF001
    reply = both_ways(server, n=4, seed=0, extra={"structured_outputs": {"choice": [text]}}, **AT_ONCE)
    assert [choice.message.content for choice in reply.choices] == [text] * 4


def test_a_response_format_holds(server):
    response_format = {"type": "json_schema", "json_schema": {"name": "w", "schema": SCHEMA, "strict": True}}
    for choice in both_ways(server, n=3, seed=0, response_format=response_format, **AT_ONCE).choices:
        jsonschema.validate(json.loads(choice.message.content), SCHEMA)


def test_reasoning_is_split_out(server):
    def reply(**extra):
        return both_ways(server, seed=0, max_tokens=60, extra={"guided_choice": ["so"], **extra})

    thinking = {"chat_template_kwargs": {"enable_thinking": True}}
    opened = both_ways(server, seed=0, max_tokens=5, extra=thinking).choices[0].message
    assert opened.reasoning and not opened.content
    split = reply(thinking_token_budget=9, **thinking)
    message = split.choices[0].message
    assert message.reasoning and (message.reasoning_content, message.content) == (message.reasoning, "so")
    assert 9 < split.usage.completion_tokens_details.reasoning_tokens < split.usage.completion_tokens
    plain = reply(reasoning_effort="none")
    assert (plain.choices[0].message.content, plain.usage.completion_tokens_details.reasoning_tokens) == ("so", 0)


def test_a_thought_comes_before_a_required_call_and_no_stop_ends_it(server):
    extra = {"reasoning_effort": "high", "thinking_token_budget": 20}
    options = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False, "seed": 1, "extra": extra}
    [free] = both_ways(server, **options).choices
    jsonschema.validate(json.loads(free.message.tool_calls[0].function.arguments), SCHEMA)
    stop = next(letter for letter in free.message.reasoning if letter in "ABCDEFGHIJKLMN#$%&*+=?@")
    [stopped] = both_ways(server, stop=stop, **options).choices
    assert (stopped.message.reasoning, stopped.finish_reason) == (free.message.reasoning, "tool_calls")


def test_a_grammar_goes_on_from_a_message_that_began_it_and_starts_after_any_other(server):
    def continued(content):
        messages = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": content}]
        extra = {"continue_final_message": True, "guided_json": SCHEMA}
        return both_ways(server, messages=messages, seed=0, extra=extra).choices[0].message.content

    for before in ("", "<think>hm</think>"):
        jsonschema.validate(json.loads('{"city": "Os' + continued(before + '{"city": "Os')), SCHEMA)
    jsonschema.validate(json.loads(continued("Here it is: ")), SCHEMA)


def test_an_unfinished_thought_goes_on_as_reasoning(server):
    messages = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "<think>so far"}]
    reply = both_ways(server, messages=messages, seed=0, max_tokens=5, extra={"continue_final_message": True})
    assert reply.choices[0].message.reasoning and not reply.choices[0].message.content


def test_a_call_that_was_cut_short_is_taken_back_as_history(server):
    options = {"tools": TOOLS, "seed": 5}
    [cut] = server.chat(tool_choice="required", max_tokens=48, **options, **AT_ONCE).choices
    [call] = cut.message.tool_calls
    assert cut.finish_reason == "length" and not call.function.arguments.endswith("}")
    messages = [{"role": "user", "content": "hi"}, cut.message, {"role": "user", "content": "go on"}]
    [again] = server.chat(messages=messages, max_tokens=1, extra={"return_token_ids": True}, **options).choices
    assert json.dumps(call.function.arguments, ensure_ascii=False) in byte_level().decode(again.prompt_token_ids)


def test_a_tool_loop_of_three_turns(server):
    messages, prompts = [{"role": "user", "content": "go"}], []
    for choice in ("required", {"type": "function", "function": {"name": "book"}}):
        reply = both_ways(
            server, messages=messages, tools=TOOLS, tool_choice=choice, parallel_tool_calls=False, seed=5, **AT_ONCE
        )
        [call] = (message := reply.choices[0].message).tool_calls
        assert (reply.choices[0].finish_reason, message.content) == ("tool_calls", None)
        jsonschema.validate(json.loads(call.function.arguments), SCHEMA)
        messages += [message, {"role": "tool", "tool_call_id": call.id, "content": "ok"}]
        prompts.append(json.dumps(json.loads(call.function.arguments), ensure_ascii=False))
    assert call.function.name == "book"

    extra = {"return_token_ids": True}
    [last] = both_ways(server, messages=messages, tools=TOOLS, seed=5, max_tokens=9, extra=extra).choices
    assert last.message.content and not last.message.tool_calls
    turns = "".join(f"a:<tool_call>{arguments}</s>t:ok</s>" for arguments in prompts)
    assert byte_level().decode(last.prompt_token_ids) == f"<s>look,book,u:go</s>{turns}a:"


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"n": 17}, "n must be from 1 to 16"),
        ({"temperature": "hot"}, "temperature"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"logit_bias": {str(VOCAB): 1}}, str(VOCAB)),
        ({"reasoning_effort": "utmost"}, "reasoning_effort must be"),
        ({"modalities": ["audio"]}, "modalities is supported only"),
        ({"stream_options": {"other": 1}}, "stream_options.other"),
        ({"guided_regex": "(", "stream": True}, "regex"),
        ({"guided_regex": "a", "response_format": {"type": "json_object"}}, "only one"),
        ({"guided_choice": ["yes", "no"], "min_tokens": 5, "stream": True, **AT_ONCE}, r"\(choice\) and min_tokens"),
        ({"tool_choice": "required"}, "no tools"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "x"}}}, "not in tools"),
        ({"tools": [{"type": "custom"}]}, r"tools\[0\].type"),
        ({"chat_template_kwargs": {"chat_template": "x"}}, "chat_template"),
        ({"messages": [{"role": "robot", "content": "x"}]}, r"messages\[0\].role"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "only text"),
        ({"messages": [{"role": "user", "content": "x" * 100_000}]}, "maximum context length is 192"),
    ],
)
def test_what_cannot_be_honoured_is_a_400(server, fields, cause):
    with pytest.raises(openai.BadRequestError, match=cause) as caught:
        server.chat(extra=fields)
    assert caught.value.type == "invalid_request_error"


def test_the_key_guards_the_api_and_every_refusal_has_openais_body(server):
    assert [model.id for model in server.client.models.list()] == [server.client.models.retrieve(MODEL).id] == [MODEL]
    assert server.fetch("/health", key=None)[0] == 200
    for status, *request in [
        (401, "/v1/models", None, None),
        (401, "/v1/completions", b"{}", KEY + "é"),
        (404, "/v1/embeddings", b"{}"),
        (404, "/v1/completions", b'{"model": "other"}'),
        (405, "/v1/completions"),
        (400, "/v1/completions", b"\xff"),
        (400, "/v1/completions", b"[" * 100_000),
        (400, "/v1/completions", b'{"prompt": "a", "top_p": NaN}'),
        (400, "/v1/completions", b'{"prompt": "a", "stop": "\\ud800"}'),
        (400, "/v1/completions", b'{"prompt": "a", "best_of": 2}'),
        (413, "/v1/completions", iter([b" " * BODY, b" "])),
    ]:
        got, body = server.fetch(*request)
        assert (got, json.loads(body)["error"].keys()) == (status, {"message", "type", "param", "code"})
    with server.open("/v1/completions", b"", length=BODY + 1) as connection:
        assert b" 413 " in connection.recv(100)


def test_a_request_with_no_token_to_choose_fails_alone(server):
    stuck = {"allowed_token_ids": [9], "bad_words": [[9, 9]]}
    neighbour = server.complete(max_tokens=100, stream=True, stream_options={"include_usage": True}, extra=ENDLESS)
    with pytest.raises(openai.BadRequestError, match="allowed_token_ids together with bad_words"):
        server.complete(extra=stuck)
    with pytest.raises(openai.APIError, match="allowed_token_ids together with bad_words"):
        list(server.complete(stream=True, extra=stuck))
    assert list(neighbour)[-1].usage.completion_tokens == 100 and server.fetch("/health")[0] == 200


def test_a_full_queue_is_a_429(server):
    connections = [server.open("/v1/completions", b"{", length=9) for _ in range(QUEUE)]
    server.settled(requests=QUEUE)
    with pytest.raises(openai.RateLimitError):
        server.complete()
    for connection in connections:
        connection.close()
    server.settled()


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_cancels(server, stream):
    body = {"prompt": "a", "n": 16, "max_tokens": 180, "stream": stream, **ENDLESS}
    before = server.settled()["generated_tokens_total"]
    with server.open("/v1/completions", json.dumps(body).encode()):
        until(lambda: server.metrics()["running"])
    after = server.settled()
    assert after["generated_tokens_total"] - before < 16 * 180 and after["pages_in_use"] == 0


def test_a_deaf_client_long_prompts_and_many_schemas_leave_a_stream_alone(server):
    def stream():
        return "".join(c.choices[0].text for c in server.complete(seed=1, max_tokens=60, stream=True, extra=ENDLESS))

    def schema(number):
        return server.complete(extra={"guided_json": {"const": number}}).choices[0].text

    alone, before = stream(), server.settled()["generated_tokens_total"]
    # With 20 alternatives for each token, the reply is more than the sockets can buffer.
    body = {"messages": [{"role": "user", "content": "a"}], "stream": True, "logprobs": True, "top_logprobs": 20}
    with server.open("/v1/chat/completions", json.dumps(body | ENDLESS | {"n": 4, "max_tokens": 100}).encode()):
        until(lambda: server.metrics()["generated_tokens_total"] == before + 400)
        with ThreadPoolExecutor(10) as pool:
            long = pool.submit(server.fetch, "/v1/completions", json.dumps({"prompt": "a b" * 80_000}).encode())
            answers = pool.map(schema, range(8))
            assert stream() == alone
        assert (long.result()[0], list(answers)) == (400, list("01234567"))
        server.settled(requests=1)


@pytest.mark.parametrize("count", [120, 2000])
@pytest.mark.slow
def test_a_soak_answers_all_who_stay_and_leaks_nothing(server, count):
    soak, process, before = Soak(server), psutil.Process(server.process.pid), server.settled()
    sizes = []
    for _ in range(4):
        soak.run(count // 4)
        after = server.settled()
        sizes.append(process.memory_info().rss / 2**20)
    preempted = after["preemptions_total"] - before["preemptions_total"]
    print(f"{dict(soak.answered)} answered, {preempted} preempted, MiB {sizes}")
    assert soak.compared > count // 6 + 3 and after["preemptions_total"] >= before["preemptions_total"] + 4
    assert len(soak.answered) == 7
    assert after["pages_in_use"] == 0 and after.get("responses_total500") == before.get("responses_total500")
    assert server.complete(ids(CONTEXT - 1, 9), extra=ENDLESS).usage.total_tokens == CONTEXT
    assert sizes[-1] - sizes[1] < 8


@pytest.mark.parametrize("load", [["--concurrency", "1,3", "--context", "70"], ["--rate", "50", "--prompts"]])
def test_bench_loads_it_without_jax(server, tmp_path, load):
    (prompts := tmp_path / "prompts.txt").write_text("one\ntwo\n")
    program = "import sys; sys.modules['jax'] = None; from specjax.cli import main; main()"
    command = [sys.executable, "-c", program, "bench", "serve", server.url, "--api-key", KEY, "--out", tmp_path]
    command += ["--requests", "4", "--max-tokens", "40", *load, *([prompts] if "--rate" in load else [])]
    before = server.settled()["generated_tokens_total"]
    subprocess.run(command, check=True, capture_output=True)
    rows = json.loads((tmp_path / "serve.json").read_text())["tables"]["serve"]
    warm_up = server.settled()["generated_tokens_total"] - before - sum(row["tokens"] for row in rows)
    assert 0 < warm_up <= 40 and [row.get("concurrency") for row in rows] == ([None] if "--rate" in load else [1, 3])
    for row in rows:
        assert row["failed"] == row["cached_share"] == 0 < row["accepted_share"]
        assert 0 < row["first_token_ms_p50"] <= row["first_token_ms_p99"] and row["tokens_per_s"] > 0


def test_a_request_sets_its_own_drafts(server):
    def ask(**extra):
        return server.chat(max_tokens=30, seed=3, extra={"allowed_token_ids": [70, 71], **extra})

    def drafts(reply):
        details = reply.usage.completion_tokens_details
        return details.accepted_prediction_tokens + details.rejected_prediction_tokens

    usual = ask()
    for own in ({"num_speculative_tokens": 1}, {"tree_choices": [[0]]}):
        reply = ask(**own)
        assert reply.choices == usual.choices and 0 < drafts(reply) <= 30 < drafts(usual)
    with pytest.raises(openai.BadRequestError, match="whose acceptance rule is typical"):
        ask(posterior_threshold=0.5)


def test_a_prediction_is_drafted_from_and_leaves_the_text_alone(server):
    def ask(**options):
        return server.chat(max_tokens=30, seed=3, extra={"allowed_token_ids": list(range(70, 90))}, **options)

    plain = ask()
    text = plain.choices[0].message.content
    parts = [{"type": "text", "text": piece} for piece in (text[:9], text[9:], "x" * 50_000)]
    for content in (text, parts):
        predicted = ask(prediction={"type": "content", "content": content})
        assert predicted.choices == plain.choices
        accepted = [reply.usage.completion_tokens_details.accepted_prediction_tokens for reply in (plain, predicted)]
        assert accepted[1] > accepted[0]
    with pytest.raises(openai.BadRequestError, match=r"prediction\.type"):
        ask(prediction={"type": "audio", "content": ""})


def test_no_control_compiles_after_warm_up(server):
    controls = [
        *({"top_k": 3}, {"min_p": 0.1}, {"top_p_decay": 0.9, "top_p_min": 0.2}, {"min_tokens": 3}, {"temperature": 0}),
        *({"presence_penalty": 1}, {"frequency_penalty": 1}, {"logit_bias": {"9": 5}}, {"allowed_token_ids": [9, 10]}),
        *({"no_repeat_ngram_size": 2}, {"bad_words": ["ab"]}, {"stop_token_ids": [9]}, {"prompt_logprobs": 2}),
        *({"stop_token_sequences": [[9, 9]]}, {"logprobs": 1, "logprobs_mode": "processed_logprobs"}),
    ]
    for index, control in enumerate(controls):
        server.complete(ids(1 + 13 * index), max_tokens=5, n=1 + index % 4, extra=control)
    warm_up, serving = server.log().split("Every batch size is ready\n")
    # JAX reports a burst's first call as a trace, though it finds that in its cache. A real one would report more.
    assert "Compiling" in warm_up and re.fullmatch(
        r"(Serving .*\n|Finished tracing burst .*\n|\S+ request id=.*\n)*", serving
    )


def test_choices_may_be_the_best_beams(server):
    search = {"use_beam_search": True, "beam_width": 4, "length_penalty": 0, "no_repeat_ngram_size": 2} | ENDLESS
    options = {"n": 3, "max_tokens": 40, "extra": search}
    reply = strictly(Completion, server.complete(["hi", "ho"], logprobs=0, temperature=0, **options))
    totals = [sum(choice.logprobs.token_logprobs) for choice in reply.choices]
    assert (len(set(totals)), reply.usage.completion_tokens) == (6, 240)
    assert [totals[:3], totals[3:]] == [sorted(totals[:3], reverse=True), sorted(totals[3:], reverse=True)]

    streamed = [""] * 6
    for chunk in server.complete(["hi", "ho"], stream=True, **options):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == [choice.text for choice in reply.choices]
    both_ways(server, logprobs=True, **options)

    ranking = {"use_beam_search": True, "guided_choice": ["x", "Q"], "bad_words": [[7]]}  # the second EOS
    ranked = server.chat(n=2, reasoning_effort="none", extra=ranking)
    assert {choice.message.content for choice in ranked.choices} == {"x", "Q"}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"length_penalty": 2}, "length_penalty needs use_beam_search"),
        ({"use_beam_search": True, "top_p": 0.5}, "top_p cannot go with use_beam_search"),
        ({"use_beam_search": True, "beam_width": 17}, "beam_width must be from n, 1, to 16"),
        ({"use_beam_search": True, "n": 4, "num_beam_groups": 3}, "num_beam_groups must be"),
        ({"use_beam_search": True, "echo": True, "logprobs": 1}, "echo cannot go with"),
    ],
)
def test_what_a_beam_search_cannot_honour_is_a_400(server, fields, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        server.complete(extra=fields)


def test_sigterm_drains(server):
    metrics = server.settled()
    assert (
        metrics["first_token_seconds_count"] >= metrics["latency_seconds_count"] >= metrics["per_token_seconds_count"]
    )
    body = b'{"prompt": "a", "stream": true}'
    with server.open("/v1/completions", body[:9], length=len(body)) as connection:
        server.settled(requests=1)
        server.process.send_signal(signal.SIGTERM)
        until(lambda: server.fetch("/health")[0] == 503)
        assert server.fetch("/v1/completions", body)[0] == 503
        connection.sendall(body[9:])
        reply = connection.makefile("rb").read()
    assert b" 200 " in reply and b"data: [DONE]" in reply and b'"error"' not in reply
    assert server.process.wait() == 0
