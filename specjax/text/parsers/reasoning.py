"""Splits what a model thinks from what it says."""

OPENER, CLOSER = "<think>", "</think>"


class ReasoningParser:
    """Takes a reply in pieces. The pieces that it gives join to the same texts wherever the reply was cut.

    Reasoning counts only at the start of a reply. The white space around it belongs to neither part.
    """

    def __init__(self, said: str = "") -> None:
        """`said` is the start of the reply, where the prompt holds it: an opening tag, or an unfinished message."""
        self._stage = "start"
        self._held = ""
        self.push(said, last=False)
        self._held = self._held.lstrip()

    @property
    def is_open(self) -> bool:
        return self._stage in ("opened", "thinking")

    def push(self, text: str, *, last: bool) -> tuple[str, str]:
        """The reasoning and the content that this piece adds."""
        text, self._held, reasoning = self._held + text, "", ""
        if self._stage == "start":
            if text.lstrip().startswith(OPENER):
                self._stage, text = "opened", text.lstrip().removeprefix(OPENER)
            elif OPENER.startswith(text.lstrip()) and not last:
                self._held, text = text, ""
            else:
                self._stage = "content"
        if self._stage == "opened" and (text := text.lstrip()):
            self._stage = "thinking"
        if self._stage == "thinking":
            thought, closer, text = text.partition(CLOSER)
            if closer or last:
                self._stage, reasoning = "closed", thought.rstrip()
            else:
                begun = next(size for size in reversed(range(len(CLOSER))) if thought.endswith(CLOSER[:size]))
                reasoning = thought[: len(thought) - begun].rstrip()
                self._held = thought[len(reasoning) :]
        if self._stage == "closed" and (text := text.lstrip()):
            self._stage = "content"
        return reasoning, text
