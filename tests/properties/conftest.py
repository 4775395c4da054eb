"""CASES scales these tests up to a campaign of about that many generated cases."""

import os
from collections import Counter

import pytest
from hypothesis import settings

from tests.support.checks import calls

CASES = int(os.environ.get("CASES") or 0)


@pytest.fixture
def explore(unprobed, record_property):
    """Call it with a hypothesis test, its usual number of cases, and its share of a campaign.

    The test returns nothing. The result is the number of fused calls.
    """

    def explore(test, usual, share):
        check, cases = test.hypothesis.inner_test, []
        test.hypothesis.inner_test = lambda **drawn: cases.append(check(**drawn))
        with calls() as made:
            settings(max_examples=round(CASES * share) or usual)(test)()
        fused = sum(kernel is not None for kernel, _ in made)
        record_property("generated", {"cases": len(cases), "fused": fused, "calls": len(made)})
        return fused

    return explore


def pytest_terminal_summary(terminalreporter):
    total = Counter()
    for report in terminalreporter.getreports("passed"):
        total.update(dict(report.user_properties).get("generated", {}))
    if total:
        line = "{cases:,} generated cases equal eager; kernels ran {fused:,} of {calls:,} calls"
        terminalreporter.write_line(line.format_map(total))
