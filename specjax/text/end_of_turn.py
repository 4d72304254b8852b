"""Which tokens end the model's turn. A checkpoint's files often disagree, and each of them counts."""

from specjax.errors import RequestError
from specjax.model.config import ModelConfig
from specjax.text.tokenizer import Tokenizer

_REPLY = "Quite so"
_AWAITING_A_RESULT = ("<|call|>", "<|tool_response>", "<start_function_response>", "<|observation|>")
_CHAT = ({"role": "user", "content": "Hello"}, {"role": "assistant", "content": _REPLY})


def end_of_turn_ids(config: ModelConfig, tokenizer: Tokenizer | None) -> tuple[int, ...]:
    """Those of config.json and generation_config.json, then of the tokenizer's settings and of its chat template."""
    more = (
        [] if tokenizer is None else [*tokenizer.end_token_ids, *_after_a_reply(tokenizer), *_after_a_call(tokenizer)]
    )
    writable = [token for token in more if token < config.vocab_size]
    return tuple(dict.fromkeys([*config.eos_token_ids, *writable]))


def _after_a_call(tokenizer: Tokenizer) -> list[int]:
    """Those with which a model waits for a tool's result. Unless they end its turn, it makes that result up."""
    template = tokenizer.chat_template or ""
    ids = (tokenizer.backend.token_to_id(name) for name in _AWAITING_A_RESULT if name in template)
    return [token for token in ids if token is not None]


def _after_a_reply(tokenizer: Tokenizer) -> list[int]:
    """The special token, if any, with which the template closes an assistant's message."""
    try:
        ids = tokenizer.encode_chat(_CHAT, add_generation_prompt=False)
    except RequestError:  # there is no template, or it wants other inputs
        return []
    detokenizer = tokenizer.detokenizer([])
    text = ""
    for token in ids:
        if text.rstrip().endswith(_REPLY) and tokenizer.is_marker(token):
            return [token]
        text += detokenizer.push([token])
    return []
