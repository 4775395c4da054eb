import pytest
import torch

import portable_fusions as pf
from tests.support import programs


@pytest.fixture
def x(randn, unprobed):
    return randn(4, 64)


@pytest.fixture(params=[pf.patch, programs.compiled], ids=["patch", "backend"])
def either(request):
    """Each way into Dynamo."""
    yield request.param
    torch.compiler.reset()
