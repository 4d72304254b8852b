"""A schema's `anyOf`, `oneOf`, `allOf`, `not`, `if` and dependencies, multiplied out to a list of cases."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from specjax.grammar.json_schema.case import Case
from specjax.grammar.json_schema.document import Document
from specjax.grammar.json_schema.keywords import OF_TYPE, TYPES, Derived, Keywords, identity, types_of
from specjax.grammar.json_schema.members import Members
from specjax.grammar.json_schema.negation import negated, violations, with_member, without
from specjax.grammar.limits import Budget

MAX_CASES = 32  # where alternatives multiply


@dataclasses.dataclass(frozen=True)
class _Draft:
    """A case in the making."""

    types: frozenset[str] = frozenset(TYPES)
    parts: tuple[Keywords, ...] = ()
    choices: tuple[Sequence[Any], ...] = ()  # one schema of each must be added
    negations: tuple[Any, ...] = ()  # schemas that it must be made to fail
    failed: frozenset[int] = frozenset()  # the ids of those for which that is done

    @property
    def case(self) -> Case:
        [name] = self.types
        return Case(name, self.parts)


class Logic:
    def __init__(self, document: Document, members: Members, budget: Budget, warn: Callable[[str], None]) -> None:
        self._document = document
        self._members = members
        self._budget = budget
        self._warn = warn
        self._cases: dict[Any, list[Case]] = {}
        self._choices: dict[int, list[Sequence[Any]]] = {}
        self._violations: dict[int, list[tuple[str | None, Any]]] = {}

    def cases(self, schemas: Sequence[Any], only: str | None = None) -> list[Case]:
        """The values that fit all these schemas. If they state no type, it is `only`, or those that they speak of."""
        key = only, *(id(self._document.keywords(schema)) for schema in schemas)
        if key not in self._cases:
            self._cases[key] = []  # for a schema whose negation asks about the schema itself
            start = _Draft(frozenset([only] if only else TYPES))
            drafts = self._chosen(self._with(start, *schemas))
            typed = [dataclasses.replace(draft, types=frozenset([name])) for draft in drafts for name in _types(draft)]
            failing = [each for draft in typed for each in self._failing(draft)]
            self._cases[key] = [draft.case for draft in failing]
        return self._cases[key]

    def _with(self, draft: _Draft, *schemas: Any) -> list[_Draft]:
        """None if that leaves no value."""
        known = set(map(id, draft.parts))
        new = [part for part in self._document.sure_parts(*schemas) if part and id(part) not in known]
        parts = (*draft.parts, *new)
        self._budget.spend(12 + 2 * len(parts) + sum(len(part.get("enum", ())) for part in new))
        types = draft.types.intersection(*map(types_of, new))
        required = {name for part in parts for name in part.get("required", ())}
        if any(name in required for part in parts for name in part.get("!absent", ())):
            types -= {"object"}
        choices = (*draft.choices, *(choice for part in new for choice in self._choices_of(part)))
        negations = (*draft.negations, *(part["not"] for part in new if "not" in part))
        return [_Draft(types, parts, choices, negations, draft.failed)] if types else []

    def _choices_of(self, part: Keywords) -> list[Sequence[Any]]:
        if id(part) not in self._choices:
            self._choices[id(part)] = list(self._new_choices(part))
        return self._choices[id(part)]

    def _new_choices(self, part: Keywords) -> Iterator[Sequence[Any]]:
        if "anyOf" in part:
            yield part["anyOf"]
        if "oneOf" in part:
            yield self._exclusive(part["oneOf"])
        if "if" in part and ("then" in part or "else" in part):
            yield [
                Derived(allOf=[part["if"], part.get("then", True)]),
                Derived(allOf=[negated(part["if"]), part.get("else", True)]),
            ]
        for name, needed in part.get("dependencies", ()):
            yield [Derived(type=["object"], required=[name], allOf=[needed]), without(name)]

    def _exclusive(self, branches: list[Any]) -> Sequence[Any]:
        """Each with the others negated, unless they are plainly lists of different values."""
        lists = [self._document.keywords(branch).get("enum") for branch in branches]
        values = [identity(value) for listed in lists for value in listed or ()]
        if None not in lists and len(set(values)) == len(values):
            return branches
        self._budget.spend(len(branches) ** 2)
        others = [negated(branch) for branch in branches]
        return [Derived(allOf=[each, *others[:index], *others[index + 1 :]]) for index, each in enumerate(branches)]

    def _chosen(self, drafts: list[_Draft]) -> list[_Draft]:
        """With all their choices made."""
        while any(draft.choices for draft in drafts):
            widest = max(len(draft.choices[0]) for draft in drafts if draft.choices)
            most = len(drafts) + widest + MAX_CASES
            drafts = self._at_most([each for draft in drafts for each in self._next_choice(draft)], most)
        return drafts

    def _next_choice(self, draft: _Draft) -> list[_Draft]:
        if not draft.choices:
            return [draft]
        rest = dataclasses.replace(draft, choices=draft.choices[1:])
        return [each for branch in draft.choices[0] for each in self._with(rest, branch)]

    def _at_most(self, drafts: list[_Draft], count: int) -> list[_Draft]:
        if len(drafts) <= count:
            return drafts
        self._warn("its alternatives multiply to too many cases, so only some of those can be written")
        return [drafts[index * len(drafts) // count] for index in range(count)]

    def _failing(self, draft: _Draft) -> list[_Draft]:
        """A draft of one type, with its negations made good."""
        drafts = [draft]
        while any(draft.negations for draft in drafts):
            drafts = self._at_most([each for draft in drafts for each in self._next_negation(draft)], MAX_CASES)
        return drafts

    def _next_negation(self, draft: _Draft) -> list[_Draft]:
        case = draft.case
        for index, schema in enumerate(draft.negations):
            keywords = self._document.keywords(schema)
            if id(keywords) in draft.failed or self._excludes(case, schema):
                continue
            if keywords in draft.parts:
                return []
            failed = draft.failed | {id(keywords)}
            rest = dataclasses.replace(draft, negations=draft.negations[index + 1 :], failed=failed)
            return self._chosen([each for way in self._ways(case, schema) for each in self._with(rest, way)])
        return [dataclasses.replace(draft, negations=())]

    def _excludes(self, case: Case, schema: Any) -> bool:
        """Whether it is plain that no value of the case fits the schema."""
        parts = self._document.sure_parts(schema)
        self._budget.spend(6 * len(parts) + len(case.parts))
        if any(case.type not in types_of(part) for part in parts):
            return True
        theirs = Case(case.type, tuple(parts))
        if case.listed is not None and theirs.listed is not None:
            self._budget.spend(len(case.listed) + len(theirs.listed))
            return set(map(identity, case.listed)).isdisjoint(map(identity, theirs.listed))
        if case.type != "object":
            return False
        if not theirs.required.isdisjoint(case.joined("!absent")):
            return True
        return any(self._tells_apart(case, theirs, name) for name in sorted(case.required))

    def _tells_apart(self, ours: Case, theirs: Case, name: str) -> bool:
        """Whether no value of this property fits both."""
        if not (others := self._members.of_name(theirs, name, sure=True)):
            return False
        parts = self._document.sure_parts(*self._members.of_name(ours, name), *others)
        self._budget.spend(8 * len(parts) + sum(len(part.get("enum", ())) for part in parts))
        return all(Case(each, tuple(parts)).listed == [] for each in set(TYPES).intersection(*map(types_of, parts)))

    def _ways(self, case: Case, schema: Any) -> list[Any]:
        """To fail the schema. One that costs the case next to nothing is taken alone."""
        keywords = self._document.keywords(schema)
        if id(keywords) not in self._violations:
            self._violations[id(keywords)] = list(violations(keywords))
        self._budget.spend(len(self._violations[id(keywords)]))
        ways = [way for name, way in self._violations[id(keywords)] if name in (None, case.type)]
        if case.type != "object" or case.listed is not None:
            return ways
        theirs = Case("object", tuple(self._document.sure_parts(schema)))
        if not self._members.has_other_names(case):
            if unwritten := [name for name in theirs.joined("required") if name not in case.names]:
                return [without(unwritten[0])]
            ways = [way for way in ways if _member_of(way) in (None, *case.names)]
        telling = [name for name in case.names if self._tells_apart(case, theirs, name)]
        if tags := [name for name in telling if name in theirs.names]:
            return [with_member(tags[0])]
        return [way for way in ways if self._is_possible(case, way)] + [with_member(name) for name in telling]

    def _is_possible(self, case: Case, way: Any) -> bool:
        name = _member_of(way)
        return name is None or bool(self.cases([*self._members.of_name(case, name), way["properties"][name]]))


def _member_of(way: Any) -> str | None:
    """The property, if this is a way to fail by the value of one."""
    return next(iter(way["properties"])) if isinstance(way, Derived) and "properties" in way else None


def _types(draft: _Draft) -> list[str]:
    types = [name for name in TYPES if name in draft.types]
    if len(types) == 1 or any("type" in part or "enum" in part for part in draft.parts):
        return types
    keywords = {keyword for part in draft.parts for keyword in part if not keyword.startswith("!")}
    return [name for name in types if OF_TYPE[name] & keywords] or types
