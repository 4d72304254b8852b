"""A format as an expression."""

from typing import Any

from specjax.errors import RequestError
from specjax.grammar import free_text
from specjax.grammar.build.nfa import Nfa
from specjax.grammar.build.vocabulary import NO_TEXT
from specjax.grammar.context_free import notation, recursion
from specjax.grammar.expressions import ALL_BYTES, NOTHING, Expression, Repeat, Rule, choice, optional, series
from specjax.grammar.formats import SchemaError
from specjax.grammar.json_schema.schema import SchemaWriter
from specjax.grammar.limits import Budget
from specjax.grammar.regular import patterns, utf8

_TEXT_BYTES = ALL_BYTES & ~(1 << NO_TEXT[0])
_REPEATS = {"optional": (0, 1), "star": (0, None), "plus": (1, None)}
_FLAGS = {"at_least_one": False, "stop_after_first": False}
# For each type of format, its fields: the type of one that is required, or the default of one that is not.
_FIELDS: dict[str, dict[str, Any]] = {
    "const_string": {"value": str},
    "json_schema": {"json_schema": object, "fallback": {}},
    "regex": {"pattern": str},
    "grammar": {"grammar": str},
    "any_text": {"excludes": []},
    "sequence": {"elements": list},
    "or": {"elements": list},
    **{name: {"content": dict} for name in _REPEATS},
    "tag": {"begin": str, "content": dict, "end": str},
    "tags_with_separator": {"tags": list, "separator": str, **_FLAGS},
    "triggered_tags": {"triggers": list, "tags": list, **_FLAGS},
}


class Translator:
    def __init__(self, budget: Budget) -> None:
        self.warnings: dict[str, None] = {}
        self._budget = budget
        self._schemas = SchemaWriter(budget, self.warnings.setdefault)
        self._schemas_seen = 0

    def expression(self, format_: Any) -> Expression:
        self._budget.spend(8)
        fields = _fields(format_)
        match fields["type"]:
            case "const_string":
                return utf8.literal(fields["value"])
            case "json_schema":
                return self._schema(fields["json_schema"], fields["fallback"])
            case "regex":
                return patterns.whole_matches(fields["pattern"], self._budget).expression()
            case "grammar":
                grammar = notation.read(fields["grammar"], self._budget, self._schemas.expression)
                recursion.rewrite(grammar.rules, self._budget)
                return grammar.start
            case "any_text":
                return self._text(dict.fromkeys(_strings(fields, "excludes"), NOTHING), may_end=True)
            case "sequence":
                return series(*map(self.expression, fields["elements"]))
            case "or":
                return choice(map(self.expression, fields["elements"]))
            case "tag":
                return series(utf8.literal(fields["begin"]), self._rest_of_tag(fields))
            case "tags_with_separator":
                return self._separated(fields)
            case "triggered_tags":
                return self._triggered(fields)
        return Repeat(self.expression(fields["content"]), *_REPEATS[fields["type"]])

    def _schema(self, schema: Any, fallback: dict[str, Any]) -> Expression:
        index = self._schemas_seen
        self._schemas_seen += 1
        left = self._budget.left
        try:
            rule = Rule("a schema", self._schemas.expression(schema))
            if Nfa(rule, ALL_BYTES, self._budget).is_empty:
                raise RequestError("No value can be written that fits the schema.")
            return rule
        except RequestError as error:
            if not fallback:
                refusal = SchemaError(str(error))
                refusal.index = index
                raise refusal from None
        # It may have used up the work of all the others. Half goes back, so that several such still come to an end.
        self._budget.left = max(self._budget.left, left // 2)
        expression = self.expression(fallback)
        self._schemas_seen = index + 1
        return expression

    def _text(self, tags: dict[bytes, Expression], *, may_end: bool) -> Expression:
        return free_text.up_to(tags, _TEXT_BYTES, self._budget, may_end=may_end)

    def _rest_of_tag(self, fields: dict[str, Any]) -> Expression:
        content, end = _fields(fields["content"]), utf8.literal(fields["end"])
        if content["type"] == "any_text" and end:
            return self._text(dict.fromkeys(_strings(content, "excludes"), NOTHING) | {end: b""}, may_end=False)
        return series(self.expression(fields["content"]), end)

    def _separated(self, fields: dict[str, Any]) -> Expression:
        tag = Rule("a tag", choice(series(begin, rest) for begin, rest in self._tags(fields)))
        more = Repeat(series(utf8.literal(fields["separator"]), tag), 0, 0 if fields["stop_after_first"] else None)
        return series(tag, more) if fields["at_least_one"] else optional(series(tag, more))

    def _triggered(self, fields: dict[str, Any]) -> Expression:
        tags = self._tags(fields)
        triggers = _strings(fields, "triggers")
        if not all(begin.startswith(tuple(triggers)) for begin, _ in tags):
            raise RequestError("In a structural_tag, each of the tags must begin with one of the triggers.")
        calls = {
            trigger: choice(series(begin[len(trigger) :], rest) for begin, rest in tags if begin.startswith(trigger))
            for trigger in triggers
        }
        first = choice(series(begin, rest) for begin, rest in tags)
        text_and_tag = self._text(calls, may_end=False)
        text_alone = self._text(dict.fromkeys(triggers, NOTHING), may_end=True)
        if fields["stop_after_first"]:
            return first if fields["at_least_one"] else choice([text_and_tag, text_alone])
        return series(first if fields["at_least_one"] else b"", Repeat(text_and_tag), text_alone)

    def _tags(self, fields: dict[str, Any]) -> list[tuple[bytes, Expression]]:
        """How each begins, and its rest."""
        tags = [_fields({"type": "tag"} | tag if isinstance(tag, dict) else tag) for tag in fields["tags"]]
        if not tags or any(tag["type"] != "tag" for tag in tags):
            raise RequestError("In a structural_tag, 'tags' must be a list of one or more tags.")
        return [(utf8.literal(tag["begin"]), Rule("a tag", self._rest_of_tag(tag))) for tag in tags]


def _fields(format_: Any) -> dict[str, Any]:
    """Checked, and with their defaults."""
    kind = format_.get("type") if isinstance(format_, dict) else None
    if not isinstance(kind, str) or kind not in _FIELDS:
        raise RequestError(f"In a structural_tag, a format must be an object with a 'type' of {', '.join(_FIELDS)}.")
    if unknown := format_.keys() - {"type", *_FIELDS[kind]}:
        raise RequestError(f"In a structural_tag, {kind} has no field {min(unknown)!r:.40}.")
    fields = {"type": kind}
    for name, declared in _FIELDS[kind].items():
        has_default = isinstance(declared, bool | list | dict)
        fields[name] = format_.get(name, declared if has_default else None)
        if not isinstance(fields[name], type(declared) if has_default else declared):
            raise RequestError(f"In a structural_tag, {kind} lacks {name!r}, or has one of a wrong type.")
    return fields


def _strings(fields: dict[str, Any], name: str) -> list[bytes]:
    if not all(isinstance(text, str) and text for text in fields[name]):
        raise RequestError(f"In a structural_tag, {name!r} must be a list of strings that are not empty.")
    return [utf8.literal(text) for text in fields[name]]
