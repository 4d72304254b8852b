"""Which values of an `enum` fit the keywords beside it."""

from collections.abc import Sequence
from typing import Any

from specjax.grammar.json_schema.case import Case
from specjax.grammar.json_schema.keywords import identity, type_of
from specjax.grammar.json_schema.logic import Logic
from specjax.grammar.json_schema.members import Members
from specjax.grammar.json_schema.numerals import Numbers
from specjax.grammar.json_schema.strings import Strings
from specjax.grammar.limits import Budget


class Checker:
    """A value that it passes is valid. It may fail one that is valid only in a way that the cases leave out."""

    def __init__(self, logic: Logic, members: Members, strings: Strings, budget: Budget) -> None:
        self._logic = logic
        self._members = members
        self._strings = strings
        self._budget = budget

    def listed(self, case: Case) -> list[Any]:
        return self._fitting(case, case.listed or [])

    def fits_case(self, case: Case, value: Any) -> bool:
        self._budget.spend(len(case.listed or ()))
        is_listed = case.listed is None or identity(value) in map(identity, case.listed)
        return is_listed and bool(self._fitting(case, [value])) and value not in case.joined("!enum")

    def _fits(self, schemas: Sequence[Any], value: Any) -> bool:
        return any(self.fits_case(case, value) for case in self._logic.cases(schemas, type_of(value)))

    def _fitting(self, case: Case, values: list[Any]) -> list[Any]:
        self._budget.spend(8 + 4 * len(values))
        match case.type:
            case "string":
                texts = self._strings.texts(case, listed=True)
                self._budget.spend(sum(map(len, values)))
                return [value for value in values if value in texts]
            case "number":
                return list(filter(Numbers.of(case).__contains__, values))
            case "object":
                return [value for value in values if self._fits_object(case, value)]
            case "array":
                return [value for value in values if self._fits_array(case, value)]
        return values

    def _fits_object(self, case: Case, value: dict[str, Any]) -> bool:
        if not (_within(len(value), *case.counts("Properties")) and case.required <= value.keys()):
            return False
        return value.keys().isdisjoint(case.joined("!absent")) and all(
            self._fits(case.all("propertyNames"), name) and self._fits(self._members.of_name(case, name), member)
            for name, member in value.items()
        )

    def _fits_array(self, case: Case, value: list[Any]) -> bool:
        if case.all("maxContains") or (case.all("uniqueItems") and len(set(map(identity, value))) < len(value)):
            return False
        for part in case.parts:
            if "contains" in part and sum(self._fits([part["contains"]], x) for x in value) < part.get(
                "minContains", 1
            ):
                return False
        fits = (self._fits(self._members.of_index(case, index), item) for index, item in enumerate(value))
        return _within(len(value), *case.counts("Items")) and all(fits)


def _within(count: int, low: int, high: int | None) -> bool:
    return low <= count and (high is None or count <= high)
