"""Random programs of the primitives have eager's bits, and run in generated kernels.

RANDOM_PROGRAMS and VALUE_SETS enlarge the seeded slice, which is shared among SHARES processes.
"""

import os
import zlib
from collections import Counter

import hypothesis
import pytest

from tests.support import random_programs

COUNT = int(os.environ.get("RANDOM_PROGRAMS", "40"))
VALUE_SETS = int(os.environ.get("VALUE_SETS", "2"))
SHARES = int(os.environ.get("SHARES", "1"))


# Triton 3.6 fails to compile a few kernels with several reductions. Their steps count as not fused.
@pytest.mark.filterwarnings("ignore:.*is retired. it failed to run .RuntimeError. PassManager")
@pytest.mark.parametrize("share", range(SHARES))
def test_random_programs(share, device, unprobed, monkeypatch, record_property):
    counts, seen = Counter(), set()

    @hypothesis.seed(share)
    @hypothesis.settings(max_examples=-(-COUNT // SHARES), phases=[hypothesis.Phase.generate])
    @hypothesis.given(random_programs.programs(share))
    def check(program):
        hypothesis.assume(program.source not in seen)
        counts.update(random_programs.run(program, device, monkeypatch, VALUE_SETS))
        seen.add(program.source)

    check()
    record_property("counts", dict(counts))
    record_property("programs", [zlib.crc32(source.encode()) for source in seen])
    assert len(seen) >= COUNT / SHARES
    # A small share varies much, so the figure for a whole run comes from the recorded counts.
    assert counts["fused"] >= (0.9 if len(seen) >= 40 else 0.8) * counts["steps"], counts
