"""How model families set apart what they think from what they say."""

import dataclasses

from specjax.text.parsers.pieces import Pieces
from specjax.text.parsers.scanner import Reading, Scanner


@dataclasses.dataclass(frozen=True)
class ReasoningFormat:
    """Reasoning counts only at the start of a reply."""

    opener: str
    closer: str
    padding: str = ""  # what the model writes after the opener

    def read(self, scan: Scanner, out: Pieces) -> Reading[str]:
        """Returns the white space that it has read, if the reply turns out to have no reasoning."""
        spaces: list[str] = []
        yield from scan.spaces(spaces.append)
        if not (yield from scan.take(self.opener)):
            return "".join(spaces)
        yield from scan.until([self.closer], out.reasoning)
        yield from scan.spaces()
        return ""


HARMONY = ReasoningFormat("<|channel|>analysis<|message|>", "<|end|>")
FORMATS = {
    "think": ReasoningFormat("<think>", "</think>", "\n"),
    "mistral": ReasoningFormat("[THINK]", "[/THINK]"),
    "gemma4": ReasoningFormat("<|channel>thought", "<channel|>", "\n"),
    "openai_gptoss": HARMONY,
}
# vLLM's names for models that all write `<think>`.
ALIASES = dict.fromkeys(("qwen3", "deepseek_r1", "nemotron_v3", "glm45"), "think")


def detect_reasoning(template: str) -> str | None:
    """The format that a chat template knows."""
    if HARMONY.opener in template:
        return "openai_gptoss"
    return next((name for name, known in FORMATS.items() if known != HARMONY and known.closer in template), None)
