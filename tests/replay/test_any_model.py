"""``graphs=True`` on modules that are no decoder."""

import copy
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import portable_fusions as pf
from portable_fusions import device as devices
from portable_fusions.regions import waiting
from portable_fusions.replay import budget, buffers, traces
from tests.support.checks import assert_identical, counts
from tests.support.fusing import sharing

pytestmark = pytest.mark.usefixtures("replaying")
thorough = pytest.mark.thorough


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.scale = nn.Linear(32, 64), 0.5
        self.register_buffer("total", torch.zeros(32))

    def forward(self, x):
        gate, value = self.up(x).chunk(2, -1)
        return x + F.silu(gate) * value * self.scale


@pytest.fixture
def pair(device, dtype):
    """A model of two such blocks, and its patched copy."""

    def build(kind=Block, **options):
        torch.manual_seed(0)
        eager = nn.Sequential(kind(), kind()).to(device, dtype).eval()
        return eager, pf.patch(copy.deepcopy(eager), graphs=True, **options)

    return build


def replays(eager, model, inputs):
    """Holds each call to eager's, and returns the number of replays among them."""
    before = counts(model)
    for ours, its in [(model(x), eager(x)) for x in inputs]:  # all are kept until the end
        assert_identical(ours, its)
    return sum(
        n for (_, kernel, _), n in (counts(model) - before).items() if kernel == "graph_replay"
    )


def notes(model):
    return " ".join(
        note for block in pf.report(model).to_dict()["blocks"] for note in block["notes"]
    )


@pytest.fixture
def warm(pair, randn):
    eager, model = pair()
    replays(eager, model, [randn(20, 32) for _ in range(4)])
    return eager, model


def test_each_block_is_replayed_on_new_data(warm, randn):
    assert replays(*warm, [randn(20, 32) for _ in range(3)]) == 6


def test_a_shape_that_never_comes_again_is_not_captured(pair, randn, monkeypatch):
    monkeypatch.delattr(traces, "Buffers")
    eager, model = pair()
    assert replays(eager, model, [randn(rows, 32) for rows in range(17, 24)]) == 0
    assert "not replayed" not in notes(model)


CHANGES = {
    "a weight in place": lambda model: model[1].up.weight.data.mul_(2),
    "a weight's memory": lambda model: setattr(model[1].up.weight, "data", -model[1].up.weight),
    "a number": lambda model: setattr(model[1], "scale", 0.25),
    "a hook": lambda model: model[1].up.register_forward_hook(lambda *call: call[2] * 3),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_followed(change, warm, randn):
    for each in warm:
        CHANGES[change](each)
    assert replays(*warm, [randn(20, 32) for _ in range(2)]) >= (change != "a hook")


@thorough
def test_a_float_that_changes_is_never_replayed_with_another_value(warm, randn):
    for scale in [0.25] * 5 + [0.125] * 5 + [0.25, 0.75]:
        for model in warm:
            model[0].scale = model[1].scale = scale
        replays(*warm, [randn(20, 32)])


@pytest.mark.parametrize("view", [lambda x: x[:, 1:33], lambda x: x[:1, :32].expand(20, 32)])
def test_an_inputs_strides_are_kept(view, pair, randn):
    assert replays(*pair(), [view(randn(20, 40)) for _ in range(6)]) >= 4


def test_results_that_share_memory_still_do(randn):
    class Parts(Block):
        def forward(self, x):
            both = F.silu(self.up(x)) * 2
            return both[:, :8], both, both.mT, x * 3 + 1, x.shape[0]

    eager = Parts().to(randn(1).device, torch.bfloat16)
    model = pf.patch(copy.deepcopy(eager), graphs=True)
    for x in [randn(20, 32) for _ in range(6)]:
        (*ours, rows), (*its, _) = model(x), eager(x)
        for both in zip(ours, its, strict=True):
            assert_identical(*both)
        assert (sharing(ours), rows) == (sharing(its), 20)
        ours[1].detach_()  # which a view refuses
    assert "graph_replay" in {kernel for _, kernel, _ in counts(model)}


class Counting(Block):
    def forward(self, x):
        self.total.add_(x[0] * 2)
        return super().forward(x)


class Normed(Block):
    def forward(self, x):
        x = F.batch_norm(x, self.total, torch.ones_like(self.total), training=True)
        return super().forward(x)


class Noisy(Block):
    def forward(self, x):
        return super().forward(x) + torch.randn_like(x)


@pytest.mark.parametrize(
    ("kind", "reason"), [(Counting, "writes to"), (Normed, "writes to"), (Noisy, "random numbers")]
)
def test_an_effect_happens_once_a_call(kind, reason, pair, randn):
    (eager, model), x = pair(kind), randn(20, 32)
    found = []
    for each in (eager, model):
        torch.manual_seed(1)
        found.append([*(each(x) for _ in range(6)), each[0].total, torch.rand(2, device=x.device)])
    for both in zip(*found, strict=True):
        assert_identical(*both)
    assert reason in notes(model)


def test_memory_outside_an_input_is_not_read_from_its_copy(pair, randn):
    class Strided(Block):
        def forward(self, x):
            return super().forward(x) + x.as_strided((20, 32), (32, 1), 0)

    (eager, model), both = pair(Strided), randn(2, 20, 32)
    replays(eager, model, [both[0]] * 5 + [both[1]])
    assert "as_strided" in notes(model)


@thorough
def test_the_graphs_of_replaced_weights_give_way(pair, randn):
    (eager, model), kept = pair(graph_bytes=4 * budget.GRAPH_BYTES), []
    for _ in range(4):
        kept.append(model[1].up.weight.data)
        for each in (eager, model):
            each[1].up.weight.data = -each[1].up.weight.data
        replays(eager, model, [randn(20, 32) for _ in range(16)])
    assert replays(eager, model, [randn(20, 32)]) == 2


def test_unpatching_frees_the_buffers_at_once(warm):
    held = [weakref.ref(each) for each in gc.get_objects() if type(each) is buffers.Buffers]
    alive = sum(each() is not None for each in held)
    pf.unpatch(warm[1])
    assert sum(each() is not None for each in held) < alive


def test_a_capture_earns_its_place(pair, randn, monkeypatch):
    monkeypatch.setattr(traces, "measure_gain", lambda *contenders: 1.0)
    eager, model = pair()
    assert replays(eager, model, [randn(20, 32) for _ in range(6)]) == 0
    assert "no faster" in notes(model)


def test_a_replay_that_differs_is_never_used(pair, randn, monkeypatch):
    monkeypatch.setattr(buffers, "_filler", lambda buffer: lambda x: buffer.copy_(-x))
    eager, model = pair()
    assert replays(eager, model, [randn(20, 32) for _ in range(6)]) == 0
    assert "other bits" in notes(model)


@thorough
def test_the_least_recent_graphs_go_first(pair, randn):
    eager, model = pair(graph_bytes=5 * budget.GRAPH_BYTES)
    replays(eager, model, [randn(17, 32)])
    for rows in (18, 19, 18, 20):
        replays(eager, model, [randn(rows, 32) for _ in range(5)])
    assert [replays(eager, model, [randn(rows, 32)]) for rows in (18, 19, 20)] == [2, 0, 2]


def test_a_budget_is_a_number_of_bytes_and_may_be_too_small(pair, randn):
    with pytest.raises(ValueError, match="whole number of bytes"):
        pair(graph_bytes="1GB")
    eager, model = pair(graph_bytes=0)
    assert replays(eager, model, [randn(20, 32) for _ in range(5)]) == 0
    assert "graph_bytes" in notes(model)


def test_patching_again_without_graphs_drops_them(warm, randn):
    pf.patch(warm[1])
    assert replays(*warm, [randn(20, 32) for _ in range(5)]) == 0


@thorough
def test_a_copy_replays_its_own_and_a_model_is_freed(warm, pair, randn):
    eager, model = pair()
    replays(eager, model, [randn(20, 32) for _ in range(4)])
    twin, held = copy.deepcopy(model), weakref.ref(model[0].up.weight)
    del model
    gc.collect()
    assert held() is None
    assert replays(eager, twin, [randn(20, 32) for _ in range(6)]) >= 4


@thorough
def test_threads_take_turns(warm, randn):
    def call(x):
        with torch.no_grad():
            return warm[1](x)

    inputs = [randn(20, 32) for _ in range(24)]
    with ThreadPoolExecutor(4) as threads:
        for x, y in zip(inputs, threads.map(call, inputs), strict=True):
            assert_identical(y, warm[0](x))


@pytest.mark.parametrize(("device_ms", "waits"), [(0.0, True), (1e9, False)])
def test_the_report_suggests_graphs(device_ms, waits, pair, randn, monkeypatch):
    class Event:
        def elapsed_time(self, end):
            return device_ms

    model = pf.patch(pair()[0])
    monkeypatch.setattr(devices.Device, "record_event", lambda where: Event())
    for _ in range(waiting._FIRST):
        model(randn(20, 32))
    assert pf.report(model).to_dict()["waits_for_host"] is waits
    assert ("graphs=True" in str(pf.report(model))) is waits
