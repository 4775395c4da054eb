"""Weights that are tensor subclasses, from torchao."""

import pytest

quantization = pytest.importorskip("torchao.quantization")


@pytest.mark.thorough
def test_int8_weights(either, order):
    order(either, lambda model: quantization.quantize_(model, quantization.Int8WeightOnlyConfig()))
    for _ in range(2):
        either.check_all_fused()
    kinds = [[type(each) for each in model.parameters()] for model in (either.model, either.eager)]
    assert kinds[0] == kinds[1]
    assert any(kind.__module__.startswith("torchao") for kind in kinds[0])
