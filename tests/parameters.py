"""Tables of cases, as pytest's parameters."""

import pytest

NATIVE = pytest.param("native", marks=pytest.mark.native)


def named(cases, *marks):
    return [pytest.param(case, id=name, marks=marks) for name, case in cases.items()]
