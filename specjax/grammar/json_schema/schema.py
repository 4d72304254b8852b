"""A JSON schema as an expression."""

import dataclasses
import functools
import json
from collections.abc import Callable, Sequence
from typing import Any

from specjax.errors import RequestError
from specjax.grammar.expressions import NOTHING, Expression, Rule, choice
from specjax.grammar.json_schema import layout
from specjax.grammar.json_schema.case import Case
from specjax.grammar.json_schema.document import Document
from specjax.grammar.json_schema.keywords import OF_TYPE, Derived, identity
from specjax.grammar.json_schema.listed import Checker
from specjax.grammar.json_schema.logic import Logic
from specjax.grammar.json_schema.members import Members
from specjax.grammar.json_schema.negation import negated
from specjax.grammar.json_schema.numerals import Numbers
from specjax.grammar.json_schema.strings import Strings, Texts
from specjax.grammar.limits import Budget
from specjax.grammar.regular import utf8
from specjax.grammar.regular.language import combined, of_texts

_MOST_INTEGERS_IN_A_SET = 128


class SchemaWriter:
    """Schemas that one writer is given share the rules for their strings and numbers."""

    def __init__(self, budget: Budget, warn: Callable[[str], None]) -> None:
        self.budget = budget
        self.warn = warn
        self.strings = Strings(budget)
        self.numbers = functools.cache(lambda numbers: numbers.expression(budget))

    def expression(self, schema: Any) -> Expression:
        return _Writer(Document(schema, self.budget), self).write(schema)


class _Writer:
    """An object or an array is a rule, which is filled in later. So a schema may hold itself, at any depth."""

    def __init__(self, document: Document, shared: SchemaWriter) -> None:
        self._document = document
        self._shared = shared
        self._strings = shared.strings
        self._members = Members(document, self._strings)
        self._logic = Logic(document, self._members, shared.budget, shared.warn)
        self._checker = Checker(self._logic, self._members, self._strings, shared.budget)
        self._rules: dict[Any, Rule] = {}
        self._unfilled: list[tuple[Rule, Case]] = []
        self._negated = functools.cache(lambda case: negated(Derived(anyOf=case.all("contains"))))

    def write(self, schema: Any) -> Expression:
        expression = self._value([schema])
        for rule, case in self._unfilled:
            if case.type == "object":
                self._fill_object(rule, case)
            else:
                self._fill_array(rule, case)
        return expression

    def _value(self, schemas: Sequence[Any]) -> Expression:
        cases = self._logic.cases(schemas)
        self._shared.budget.spend(8 + 8 * len(cases))
        return choice(dict.fromkeys(self._of_case(case) for case in cases))

    def _of_case(self, case: Case) -> Expression:
        if case.listed is not None:
            return choice(map(_literal, self._checker.listed(case)))
        if case.type == "string":
            return self._strings.rule(self._strings.texts(case))
        if case.type == "number":
            return self._shared.numbers(Numbers.of(case))
        parts = tuple(part for part in case.parts if not OF_TYPE[case.type].isdisjoint(part))
        key = case.type, *map(id, parts)
        if key not in self._rules:
            self._rules[key] = Rule(f"an {case.type}", closed=True)
            self._unfilled.append((self._rules[key], dataclasses.replace(case, parts=parts)))
        return self._rules[key]

    def _fill_object(self, rule: Rule, case: Case) -> None:
        keys = self._logic.cases(case.all("propertyNames"), "string")
        has_others = self._members.has_other_names(case)
        names = dict(case.names)
        if has_others:
            listed = (name for key in keys if key.listed is not None for name in self._checker.listed(key))
            names |= dict.fromkeys(name for name in listed if name not in case.joined("!absent"))
        named = []
        for name in names:
            is_allowed = any(self._checker.fits_case(key, name) for key in keys)
            value = self._value(self._members.of_name(case, name)) if is_allowed else NOTHING
            named.append((_literal(name), value, name in case.required))
        taken = [*names, *case.joined("!absent")]
        others = [each for key in keys if has_others and key.listed is None for each in self._others(case, key, taken)]
        low, high = case.counts("Properties")
        if others and low > len(named) + 1:
            raise RequestError(f"'minProperties' cannot be enforced at {low} with {len(named)} properties named.")
        if (high is None or low <= high) and low <= len(named) + bool(others):
            layout.fill_object(rule, named, others, (low, high), self._shared.budget)

    def _others(self, case: Case, key: Case, taken: list[str]) -> list[tuple[Expression, Expression]]:
        """Strings for the names that are not `taken`, each with the value that it has."""
        budget = self._shared.budget
        texts = self._strings.texts(key)
        language = combined([texts.language], [of_texts(taken, budget)] if taken else [], budget)
        regions = [(language, frozenset[str]())]
        for pattern in dict.fromkeys(case.joined("patternProperties")):
            inside = self._strings.matching(pattern)
            outside = self._strings.matching(pattern, widest=True)
            matching = [(combined([region, inside], [], budget), found | {pattern}) for region, found in regions]
            others = [(combined([region], [outside], budget), found) for region, found in regions]
            regions = [(region, found) for region, found in matching + others if region]
        # Beside patterns or names, the rest are written only if the schema speaks of them.
        if not case.all("additionalProperties") and any(found for _, found in regions):
            regions = [(region, found) for region, found in regions if found]
        members = []
        for region, found in regions:
            schemas = self._members.of_key(case, None, found.__contains__, found.__contains__)
            if self._logic.cases(schemas):
                members.append((self._strings.rule(Texts(region, texts.low, texts.high)), self._value(schemas)))
        return members

    def _fill_array(self, rule: Rule, case: Case) -> None:
        low, high = case.counts("Items")
        wanted = self._contained(case)
        low = max(low, len(wanted))
        if high is not None and low > high:
            return
        count = max(len(wanted), *map(len, [(), *case.all("prefixItems")]))
        unwanted = [self._negated(case)] if case.all("maxContains") and case.all("contains") else []
        *heads, item = [
            [*self._members.of_index(case, index), *(wanted[index] if index < len(wanted) else unwanted)]
            for index in range(count + 1)
        ]
        if case.all("uniqueItems") and (high is None or high > 1):
            listed = [] if heads else [self._every_value(each) for each in self._logic.cases(item)]
            if not heads and None not in listed:
                values = {identity(value): value for each in listed for value in each or ()}
                layout.fill_set(rule, [_literal(value) for value in values.values()], low, high, self._shared.budget)
                return
            if low > 1:
                raise RequestError("'uniqueItems' cannot be enforced with 'minItems' above 1, except on an 'enum'.")
            self._shared.warn("an array with 'uniqueItems' gets at most one item, since its items are not an 'enum'")
            high = 1
        layout.fill_array(rule, [self._value(head) for head in heads], self._value(item), low, high)

    def _every_value(self, case: Case) -> list[Any] | None:
        """None if they are too many to list."""
        if case.listed is not None:
            return self._checker.listed(case)
        self._shared.budget.spend(_MOST_INTEGERS_IN_A_SET)
        return Numbers.of(case).few_integers(_MOST_INTEGERS_IN_A_SET) if case.type == "number" else None

    def _contained(self, case: Case) -> list[list[Any]]:
        """What `contains` asks of the first items."""
        parts = [part for part in case.parts if "contains" in part]
        if len(parts) > 1 and case.all("maxContains"):
            raise RequestError("'maxContains' cannot be enforced beside another 'contains'.")
        if any(part.get("minContains", 1) > part.get("maxContains", part.get("minContains", 1)) for part in parts):
            return [[False]]
        self._shared.budget.spend(sum(32 * part.get("minContains", 1) for part in parts))
        return [[part["contains"]] for part in parts for _ in range(part.get("minContains", 1))]


def _literal(value: Any) -> bytes:
    return utf8.literal(json.dumps(value, ensure_ascii=False))
