"""A server whose model says what a test tells it to. All else is real: its checks, its tokenizer and its stops."""

import asyncio
import contextlib
import json
import types

import anthropic
import openai

from specjax import LLM
from specjax.serve.served import Served
from specjax.serve.settings import ServerSettings
from specjax.text.tokenizer import Tokenizer
from tests.serve.inside import serving
from tests.tiny_models import tiny_model
from tests.tiny_tokenizers import EOS, byte_level

KEY = "sesame"
TEMPLATE = (
    "{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}"
    "{% for m in messages %}{{ m.role }}:"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}{% endfor %}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{{ '<think></think>' if enable_thinking is false }}{% endif %}"
)
WEATHER = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}


def call(city):
    return f"<tool_call>\n{json.dumps({'name': 'weather', 'arguments': {'city': city}})}\n</tool_call>"


def served_with(template=TEMPLATE, **settings):
    """What reading a request needs, with no model behind it."""
    tokenizer = Tokenizer(byte_level(chat_template=template))
    facts = {"max_model_len": 1024, "is_encoder_decoder": False, "media_limits": {"image": 1}}
    llm = types.SimpleNamespace(tokenizer=tokenizer, loras=[], generation_defaults={}, **facts)
    return Served.of(llm, ServerSettings(served_model_name="m", **settings))


class Script:
    """Each request gets the next of `replies`, three tokens at a time. An error among them ends its request."""

    def __init__(self, *replies, template=TEMPLATE, special=(), context=1024):
        self._tokenizer = byte_level(chat_template=template)
        self._tokenizer.add_special_tokens({"additional_special_tokens": list(special)})
        model = tiny_model(vocab_size=320 + len(special), eos_token_ids=(EOS,), max_positions=context)
        self.llm = LLM(model, tokenizer=self._tokenizer, max_num_seqs=1)
        self.llm.submit = self._submit
        self.replies = list(replies)
        self.requests = []

    @property
    def prompts(self):
        return [self._tokenizer.decode(request.prompt) for request in self.requests]

    @property
    def params(self):
        return self.requests[-1].params

    def run(self, test, **settings):
        """Calls `test` with the clients."""

        async def main():
            async with serving(self.llm, api_key=KEY, **settings) as (_, http, _), contextlib.AsyncExitStack() as stack:
                url = str(http.make_url(""))
                http.session.headers["Authorization"] = f"Bearer {KEY}"
                options = {"api_key": KEY, "max_retries": 0, "_strict_response_validation": True}
                clients = types.SimpleNamespace(
                    http=http,
                    openai=await stack.enter_async_context(openai.AsyncOpenAI(base_url=f"{url}/v1", **options)),
                    anthropic=await stack.enter_async_context(anthropic.AsyncAnthropic(base_url=url, **options)),
                )
                return await test(clients)

        return asyncio.run(main())

    def _submit(self, prompt, params, on_delta, group):
        [request] = self.llm._requests(prompt, params)
        self.requests.append(request)
        reply = self.replies.pop(0)
        if isinstance(reply, Exception):
            on_delta(reply)
            return types.SimpleNamespace(cancel=lambda: None)
        output = request.output
        tokens = [*self._tokenizer.encode(reply, add_special_tokens=False), EOS][: request.limit - len(request.prompt)]
        for start in range(0, len(tokens), 3):
            burst = tokens[start : start + 3]
            output.extend(burst, [[0, 0, 0]] * len(burst), None)
            if start + 3 >= len(tokens):
                break
            output.settle()
            if output.finish_reason:
                break
            on_delta(output.take(0))
        output.end("stop" if tokens[-1] == EOS else "length")
        on_delta(output.take(0, request.result("xla", "same text")))
        return types.SimpleNamespace(cancel=lambda: None)
