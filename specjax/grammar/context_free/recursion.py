"""Rewrites recursive rules, to the same language, in forms that one stack can follow.

Recursion on the left and between operators becomes repetition. What is left is made the start of a closed rule, which
runs to the bracket or keyword after it.
"""

import functools
from collections.abc import Callable

from specjax.errors import RequestError
from specjax.grammar.expressions import Choice, Expression, Graph, Repeat, Rule, Series, WordBreak, choice, series
from specjax.grammar.limits import Budget

type _Option = tuple[Expression, ...]


def rewrite(rules: list[Rule], budget: Budget) -> None:
    own = set(rules)
    nullable = _Nullable(rules, budget)
    # A rule's own loop goes first, so that another which begins with it can be opened up.
    for through in (set(), own):
        for rule in rules:
            _Left(rule, through, nullable, budget).remove()
    # A keyword is the weaker guess, as a name may spell it too. It is tried only for what brackets leave recursive.
    for closes in (_is_closing_bracket, _is_keyword):
        closer = _Closer(_recursive(rules, budget), closes, budget)
        for rule in rules:
            rule.body = closer.closed(rule.body, rule.name)


def _children(expression: Expression) -> tuple[Expression, ...]:
    match expression:
        case Series():
            return expression.parts
        case Choice():
            return expression.options
        case Repeat():
            return (expression.body,)
    return ()


def _rules_in(expression: Expression, budget: Budget) -> set[Rule]:
    budget.spend(1)
    if isinstance(expression, Rule):
        return {expression}
    return {rule for child in _children(expression) for rule in _rules_in(child, budget)}


def _recursive(rules: list[Rule], budget: Budget) -> set[Rule]:
    """The rules from which one that calls itself can be reached, with no closed rule on the way."""
    calls = {rule: _rules_in(rule.body, budget) for rule in rules}
    left = set(rules)
    while finite := {rule for rule in left if left.isdisjoint(calls[rule])}:
        budget.spend(len(left))
        left -= finite
    return left


class _Nullable:
    """Whether an expression matches the empty text."""

    def __init__(self, rules: list[Rule], budget: Budget) -> None:
        self._own = set(rules)
        self._budget = budget
        self._rules: set[Rule] = set()
        while found := {rule for rule in self._own - self._rules if self(rule.body)}:
            self._rules |= found

    def __call__(self, expression: Expression) -> bool:
        self._budget.spend(1)
        match expression:
            case Rule():
                return expression in self._rules if expression in self._own else self(expression.body)
            case Series():
                return all(map(self, expression.parts))
            case Choice():
                return any(map(self, expression.options))
            case Repeat():
                return not expression.low or self(expression.body)
            case Graph():
                return (b"", None) in expression.edges[0]
        return expression == b"" or isinstance(expression, WordBreak)


class _Left:
    """Takes out of one rule its calls of itself on the left, also those by way of the rules `through`."""

    def __init__(self, rule: Rule, through: set[Rule], nullable: _Nullable, budget: Budget) -> None:
        self._rule = rule
        self._through = through
        self._nullable = nullable
        self._budget = budget

    def remove(self) -> None:
        rule = self._rule
        if not self._begins_with_it(rule.body, set()):
            return
        options = self._options((rule.body,), ())
        lefts = [option[1:] for option in options if option[:1] == (rule,) and len(option) > 1]
        others = [option for option in options if option[:1] != (rule,)]
        infixes = choice(series(*option[:-1]) for option in lefts if option[-1] is rule)
        postfixes = choice(series(*option) for option in lefts if option[-1] is not rule)
        prefixes = choice(series(*option[:-1]) for option in others if option[-1:] == (rule,))
        atoms = choice(series(*option) for option in others if option[-1:] != (rule,))
        operand = series(Repeat(prefixes), atoms, Repeat(postfixes))
        rule.body = series(operand, Repeat(series(infixes, operand)))

    def _begins_with_it(self, expression: Expression, seen: set[Rule]) -> bool:
        self._budget.spend(1)
        if expression is self._rule:
            return True
        if isinstance(expression, Rule):
            is_new = expression in self._through and expression not in seen
            seen.add(expression)
            return is_new and self._begins_with_it(expression.body, seen)
        for child in _children(expression):
            if self._begins_with_it(child, seen):
                return True
            if isinstance(expression, Series) and not self._nullable(child):
                break
        return False

    def _options(self, parts: _Option, opened: tuple[Rule, ...]) -> list[_Option]:
        """The same texts, as series that begin with the rule itself or cannot begin with it."""
        self._budget.spend(4 + len(parts))
        is_group = len(parts) == 1 and isinstance(parts[0], Series | Choice)
        if not is_group and (parts[:1] == (self._rule,) or not self._begins_with_it(Series(parts), set())):
            return [parts]
        first, rest = parts[0], parts[1:]
        match first:
            case Series():
                return self._options((*first.parts, *rest), opened)
            case Choice():
                return [each for option in first.options for each in self._options((option, *rest), opened)]
            case Rule() if first not in opened:
                return self._options((first.body, *rest), (*opened, first))
            case Repeat() if first.high == 0:
                return self._options(rest, opened)
            case Repeat() if not self._nullable(first.body):
                again = Repeat(first.body, max(first.low - 1, 0), first.high and first.high - 1)
                none = [] if first.low else self._options(rest, opened)
                return self._options((first.body, *([again] if again.high != 0 else []), *rest), opened) + none
            case b"":
                return self._options(rest, opened)
        raise RequestError(
            f"The grammar cannot be followed with one stack: {self._rule.name} can begin with itself in a roundabout "
            "way. Write it with * or +, or with its own name first."
        )


class _Closer:
    """Its guess may be wrong. The machine then finds that the rule is not closed."""

    def __init__(self, recursive: set[Rule], closes: Callable[[Expression], bool], budget: Budget) -> None:
        self._closes = closes
        self.closed = functools.cache(self._closed)  # so that an operand, which stands twice, keeps one set of states
        self._recurses = functools.cache(lambda expression: not recursive.isdisjoint(_rules_in(expression, budget)))

    def _closed(self, expression: Expression, name: str) -> Expression:
        if not self._recurses(expression):
            return expression
        match expression:
            case Choice():
                return choice(self.closed(option, name) for option in expression.options)
            case Repeat():
                return Repeat(self.closed(expression.body, name), expression.low, expression.high)
            case Series():
                return self._closed_series([self.closed(part, name) for part in _flat(expression)], name)
        return expression

    def _closed_series(self, parts: list[Expression], name: str) -> Expression:
        """A rule begins after the last literal before a call, where every other reading of the text has one begin."""
        done: list[Expression] = []
        start = 0
        has_call = False
        for part in parts:
            done.append(part)
            has_call |= self._recurses(part)
            if has_call and not self._recurses(part) and self._closes(part):
                done[start:] = [Rule(name, series(*done[start:]), closed=True, is_guess=True)]
                has_call = False
            if not has_call and _literal(part).strip():
                start = len(done)
        return series(*done)


def _literal(expression: Expression) -> bytes:
    """The only text of a terminal, or none."""
    if isinstance(expression, Rule):
        expression = expression.body
    if isinstance(expression, Series) and expression.parts:  # what is ignored may come first
        expression = expression.parts[-1]
    return expression if isinstance(expression, bytes) else b""


def _is_closing_bracket(expression: Expression) -> bool:
    text = _literal(expression)
    return any(bracket in text for bracket in (b")", b"]", b"}", b"</"))


def _is_keyword(expression: Expression) -> bool:
    """A regex may be one, such as a word in any case."""
    return isinstance(expression, Graph) or bool(_literal(expression).strip())


def _flat(expression: Expression) -> list[Expression]:
    if not isinstance(expression, Series):
        return [expression]
    return [each for part in expression.parts for each in _flat(part)]
