"""Architectures that nobody has looked at are exact, and get something fused."""

import diffusers
import pytest
import transformers

import portable_fusions as pf
from tests.support import architectures
from tests.support.checks import assert_identical

PLACES = {transformers: 34, diffusers: 6}
QUICK = {transformers: 3, diffusers: 1}
DRAWS = [
    pytest.param(
        library,
        place,
        id=f"{library.__name__}-{place}",
        marks=[pytest.mark.thorough] * (place >= QUICK[library]),
    )
    for library, places in PLACES.items()
    for place in range(places)
]


@pytest.mark.parametrize(("library", "place"), DRAWS)
def test_a_drawn_architecture(library, place, device, dtype, unprobed, record_property):
    names = architectures.draw(library, place, PLACES[library])
    built = ((name, architectures.build(library, name, device, dtype)) for name in names)
    name, (model, run) = next(each for each in built if each[1])
    record_property("architecture", name)
    expected = run()
    pf.patch(model)
    for _ in range(2):
        for pair in zip(run(), expected, strict=True):
            assert_identical(*pair)
    assert pf.report(model).to_dict()["fused"] > 0, f"{name}: {pf.report(model)}"
