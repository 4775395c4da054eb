import pytest

from tests.support import stacks
from tests.support.checks import thorough


@pytest.fixture
def flux(device, unprobed):
    return stacks.Denoiser(device)


@pytest.fixture
def llama(device, unprobed):
    return stacks.Decoder(device)


@pytest.fixture(params=["flux", "llama"])
def either(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=[*thorough("patch first"), "patch last"])
def order(request):
    """Call it with a pair and a change, to make the change to both and to patch one."""

    def apply(pair, change):
        steps = [pair.patch, lambda: pair.change(change)]
        for step in steps if request.param == "patch first" else steps[::-1]:
            step()

    return apply
