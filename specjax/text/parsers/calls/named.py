"""A call is a name, a separator and JSON arguments: later Mistrals, and GLM-4."""

import dataclasses
import json
import re
from typing import Any

from specjax.text.parsers.calls.base import Schemas, TaggedCalls, begin_call, json_arguments
from specjax.text.parsers.pattern import Chain, Either, Pattern, Regex, optional, separated
from specjax.text.parsers.pieces import Pieces
from specjax.text.parsers.scanner import Reading, Scanner, discard


@dataclasses.dataclass(frozen=True)
class NamedCalls(TaggedCalls):
    separator: str
    id_tag: str = ""  # some models put an id of their own between this and the separator

    def write(self, calls: list[tuple[str, Any]]) -> str:
        written = [f"{name}{self.separator}{json.dumps(given, ensure_ascii=False)}" for name, given in calls]
        return self.opener + (self.opener or "\n").join(written)

    def _read_calls(self, scan: Scanner, out: Pieces, tools: Schemas) -> Reading[bool]:
        yield from scan.spaces()
        tags = [tag for tag in (self.separator, self.id_tag) if tag]
        heads = {name + tag: (name, tag) for name in tools for tag in tags}
        head = yield from scan.take(*heads)
        if head is None:
            return False
        name, tag = heads[head]
        if tag == self.id_tag:
            yield from scan.until([self.separator], discard)
        yield from scan.spaces()
        if not (yield from scan.take("{")):
            return False
        begin_call(scan, out, name)
        out.arguments("{")
        yield from scan.json_object(out.arguments, depth=1)
        return True

    def _calls(self, tools: Schemas, *, parallel: bool) -> Pattern:
        own_id = optional(self.id_tag, Regex("[a-zA-Z0-9]{9}")) if self.id_tag else ""
        call = Either(
            *(Chain(name, own_id, self.separator, json_arguments(name, schema)) for name, schema in tools.items())
        )
        return separated(call, self.opener, many=parallel) if self.opener else call

    def _text(self, tools: Schemas) -> Pattern:
        """GLM-4 starts an answer with a line break, where a call has its name."""
        return Regex(rf"\n+(?:{_not_starting_with([name + self.separator for name in tools])})")


def _not_starting_with(heads: list[str], first: str = r"\s") -> str:
    """A regex for the texts that start with none of these, nor with a character of `first`."""
    options = [f"[^{first}{''.join(sorted({re.escape(head[0]) for head in heads}))}](?s:.*)", ""]
    for start in sorted({head[0] for head in heads}):
        rests = [head[1:] for head in heads if head[0] == start]
        if all(rests):
            options.append(f"{re.escape(start)}(?:{_not_starting_with(rests, '')})")
    return "|".join(options)
