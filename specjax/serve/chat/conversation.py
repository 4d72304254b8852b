"""A request that is a conversation. Every API that has those translates its own into a `ChatRequest`."""

from __future__ import annotations

import dataclasses

from specjax.engine.params.controls import GRAMMARS
from specjax.engine.params.sampling import SamplingParams
from specjax.errors import RequestError
from specjax.grammar import PrefixError, SchemaError
from specjax.serve.chat.call_grammar import CallGrammar
from specjax.serve.chat.prompt import ChatPrompt, chat_prompt
from specjax.serve.chat.thinking import budget_for, thought_tokens
from specjax.serve.chat.tools import Tools, read_tools
from specjax.serve.errors import ApiError
from specjax.serve.exchange import Exchange
from specjax.serve.json_object import Json, refusal
from specjax.serve.openai.protocol import ChatRequest
from specjax.serve.served import Served
from specjax.text.media_parts import with_media
from specjax.text.parsers.calls import harmony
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
        tools = read_tools(body, served.tool_format)
        limit = served.max_model_len
        prompt = chat_prompt(body, tools, served, None if body.truncate_prompt_tokens else limit)
        ids = body.truncated(prompt.ids, limit, max_tokens)
        check_count(len(ids), "tokens", limit)
        self.prompts = [with_media(ids, prompt.media, served.settings.media_urls)]
        self.has_media = bool(prompt.media)
        self.prompt_tokens = len(ids)
        self._said = prompt.said
        self._calls: CallGrammar | None = None
        controls = self._with_thinking(controls, prompt, body.reasoning_effort)
        self.params = SamplingParams(**self._with_grammar(controls, tools)).with_defaults(served.chat_defaults)
        self._schemas = tools.schemas if tools else {}
        self._parallel = tools is None or tools.parallel
        self._shows_reasoning = body.include_reasoning

    def relax(self, error: RequestError) -> bool:
        if isinstance(error, PrefixError) and self.params.grammar_prefix == self._answer_so_far:
            self.params = dataclasses.replace(self.params, grammar_prefix="")  # the message led up to it
            return True
        if self._calls and self._calls.loosen():  # together, the schemas may be too much
            self.params = dataclasses.replace(self.params, structural_tag=self._calls.structural_tag())
            return True
        if isinstance(error, SchemaError) and self._calls and (tool := self._calls.tool_of(error.index)):
            raise ApiError(f"The parameters of {tool} cannot be enforced. {error}", param="tools")
        return False

    @property
    def _answer_so_far(self) -> str | None:
        """What the prompt holds of the answer. None while the reply is inside a thought."""
        reasoning = self._served.reasoning
        if not (reasoning and self._said.lstrip().startswith(reasoning.opener)):
            return self._said.removeprefix(harmony.FINAL)
        _, closer, answer = self._said.partition(reasoning.closer)
        return answer.lstrip() if closer else None

    def _with_thinking(self, controls: Json, prompt: ChatPrompt, effort: str | None) -> Json:
        """Tells the engine of the thought, if there can be one. Grammars and stops then wait for its end."""
        reasoning = self._served.reasoning
        if "reasoning_end" in controls:
            return controls
        if reasoning is None:
            if "thinking_token_budget" in controls:
                raise refusal("thinking_token_budget", "needs a model that reasons, or reasoning_end")
            return controls
        start = reasoning.opener if prompt.may_think else None
        tags = {"reasoning_start": start, "reasoning_end": reasoning.closer}
        controls = tags | {"thinking_token_budget": budget_for(effort, self._served)} | controls
        if prompt.may_think or self._answer_so_far is None:
            return controls
        SamplingParams(
            reasoning_end=reasoning.closer, thinking_token_budget=controls["thinking_token_budget"]
        )  # checks it
        return controls | dict.fromkeys([*tags, "thinking_token_budget"])

    def _with_grammar(self, controls: Json, tools: Tools | None) -> Json:
        tool_format = self._served.tool_format
        own = {name: controls[name] for name in GRAMMARS if name in controls}
        is_framed = bool(tool_format and tool_format.frames_replies)
        more: Json = {"skip_special_tokens": False} if tools and tool_format and tool_format.has_special_tags else {}
        if is_framed and self._said.startswith(harmony.FINAL):
            if tools and tools.required:
                raise refusal("tool_choice", "cannot require a call of this model once it has begun its answer")
        elif tool_format and ((own and (tools or is_framed)) or (tools and tools.enforced)):
            self._calls = CallGrammar(tools, own, tool_format)
            more |= dict.fromkeys(own) | {"structural_tag": self._calls.structural_tag()}
        if (own or self._calls) and not controls.get("reasoning_end"):
            more["grammar_prefix"] = controls.get("grammar_prefix", self._answer_so_far or "")
        return controls | more

    def _parser(self) -> ReplyParser:
        served = self._served
        return ReplyParser(
            served.reasoning, served.tool_format, self._schemas, parallel=self._parallel, said=self._said
        )

    def _reasoning_tokens(self) -> int:
        start = self.params.reasoning_start or ""
        end = self.params.reasoning_end
        thinkers = [result for result in self.results.values() if (result.text or "").lstrip().startswith(start)]
        return sum(thought_tokens(result.token_ids, end, self._served) for result in thinkers) if end else 0
