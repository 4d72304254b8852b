"""A request that is a conversation. Every API that has those translates its own into a `ChatRequest`."""

from __future__ import annotations

import dataclasses

from specjax.engine.params.controls import GRAMMARS
from specjax.engine.params.sampling import SamplingParams
from specjax.serve.chat.call_grammar import grammar_for
from specjax.serve.chat.prompt import chat_prompt
from specjax.serve.chat.tools import read_tools
from specjax.serve.exchange import Exchange
from specjax.serve.json_object import refusal
from specjax.serve.openai.protocol import ChatRequest
from specjax.serve.served import Served
from specjax.text.media_parts import with_media
from specjax.text.parsers.reply import ReplyParser
from specjax.text.prompt_length import check_count


class ChatExchange(Exchange):
    def __init__(self, body: ChatRequest, served: Served) -> None:
        super().__init__(body, served)
        if body.top_logprobs and not body.logprobs:
            raise refusal("top_logprobs", "needs logprobs to be true")
        max_tokens = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
        controls = self._controls(body)
        controls |= {"max_tokens": max_tokens, "logprobs": body.top_logprobs if body.logprobs else None}
        params = SamplingParams(**controls).with_defaults(served.chat_defaults)
        tools = read_tools(body, served.tool_format)
        limit = served.max_model_len
        prompt = chat_prompt(body, tools, served, None if body.truncate_prompt_tokens else limit)
        ids = body.truncated(prompt.ids, limit, max_tokens)
        self._said = prompt.said
        own = {name: controls[name] for name in GRAMMARS if name in controls}
        if (own or (tools and tools.required)) and served.reasoning and self._is_thinking:
            closing = f"\n{served.reasoning.closer}\n\n"
            ids += served.tokenizer.encode(closing, add_special_tokens=False)
            self._said += closing
        check_count(len(ids), "tokens", limit)
        self.prompts = [with_media(ids, prompt.media, served.settings.media_urls)]
        self.has_media = bool(prompt.media)
        self.prompt_tokens = len(ids)
        self.params = dataclasses.replace(params, **grammar_for(tools, own, served.tool_format))
        if tools and served.tool_format and served.tool_format.has_special_tags:
            self.params = dataclasses.replace(self.params, skip_special_tokens=False)
        self._schemas = tools.schemas if tools else {}
        self._parallel = tools is None or tools.parallel
        self._shows_reasoning = body.include_reasoning

    @property
    def _is_thinking(self) -> bool:
        """As the reply starts."""
        reasoning = self._served.reasoning
        return bool(
            reasoning and self._said.lstrip().startswith(reasoning.opener) and reasoning.closer not in self._said
        )

    def _parser(self) -> ReplyParser:
        served = self._served
        return ReplyParser(
            served.reasoning, served.tool_format, self._schemas, parallel=self._parallel, said=self._said
        )

    def _reasoning_tokens(self) -> int:
        return 0
