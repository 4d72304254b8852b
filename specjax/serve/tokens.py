"""`/tokenize` and `/detokenize`, as vLLM has them. A text may be longer than the context."""

from typing import Any

from specjax.serve.chat.prompt import chat_prompt
from specjax.serve.chat.tools import read_tools
from specjax.serve.json_object import Json, refusal
from specjax.serve.openai.protocol import ChatRequest, ModelRequest
from specjax.serve.served import Served


class _TokenizeRequest(ModelRequest):
    prompt: str
    add_special_tokens: bool = True
    return_token_strs: bool = False


class _TokenizeChatRequest(ChatRequest):
    return_token_strs: bool = False


class _DetokenizeRequest(ModelRequest):
    tokens: list[Any]


def tokenize(value: Any, served: Served) -> Json:
    body: _TokenizeRequest | _TokenizeChatRequest
    if isinstance(value, dict) and value.get("messages") is not None:
        body = _TokenizeChatRequest.read(value, context=served)
        ids = chat_tokens(body, served)
    else:
        body = _TokenizeRequest.read(value, context=served)
        ids = served.tokenizer.encode(body.prompt, add_special_tokens=body.add_special_tokens)
    names = list(map(served.tokenizer.backend.id_to_token, ids)) if body.return_token_strs else None
    return {"count": len(ids), "max_model_len": served.max_model_len, "tokens": ids, "token_strs": names}


def detokenize(value: Any, served: Served) -> Json:
    ids = _DetokenizeRequest.read(value, context=served).tokens
    backend = served.tokenizer.backend
    if not set(map(type, ids)) <= {int}:
        raise refusal("tokens", "must be a list of token ids")
    for token in set(ids):
        if not 0 <= token < 2**32 or backend.id_to_token(token) is None:
            raise refusal("tokens", f"holds {str(token)[:20]}, which is outside the vocabulary")
    return {"prompt": backend.decode_batch([ids], skip_special_tokens=False)[0]}


def chat_tokens(body: ChatRequest, served: Served) -> list[int]:
    prompt = chat_prompt(body, read_tools(body, served.tool_format), served, limit=None)
    if prompt.media:
        raise refusal("messages", "has images or audio, whose tokens only the usage of a reply counts")
    return body.truncated(prompt.ids, served.max_model_len, body.max_tokens)
