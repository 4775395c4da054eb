import pytest
import torch

import portable_fusions as pf
from tests.support import programs


@pytest.fixture
def x(randn, unprobed):
    return randn(4, 64)


@pytest.fixture(params=[pf.patch, pf.fuse, programs.compiled], ids=["patch", "fuse", "backend"])
def either(request):
    """Each way into Dynamo."""
    yield request.param
    torch.compiler.reset()


@pytest.fixture(params=[pf.patch, pf.fuse], ids=["patch", "fuse"])
def audited(request):
    """Each way in whose first call runs the user's own code, to check the trace."""
    return request.param
