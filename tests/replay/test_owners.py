"""``graphs=True`` joins an owner's blocks into one graph, which may start before its guards."""

import copy
import functools
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import portable_fusions as pf
from benchmarks.zoo import ZOO, Builder
from portable_fusions import compat
from portable_fusions.regions import waiting
from portable_fusions.replay import buffers, joints, traces
from tests.support.checks import assert_identical, counts

SETTLED = 15  # calls
SHIFT = 1.0
UNET = pytest.param("sd15-unet", marks=pytest.mark.thorough)


@pytest.fixture(autouse=True)
def joining(replaying, monkeypatch):
    monkeypatch.setattr(joints, "_MOST_TRACES", 2)
    monkeypatch.setattr(waiting.Pace, "waits_for_host", lambda pace: True)
    with torch.no_grad():
        yield


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.scale = nn.Linear(32, 64), 0.5

    def forward(self, x):
        gate, value = self.up(x).chunk(2, -1)
        return x + F.silu(gate) * value * self.scale


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks, self.seen = nn.ModuleList(Block() for _ in range(2)), []

    def forward(self, x):
        for block in self.blocks:
            x = block(x) + SHIFT
        return x


class Pair:
    def __init__(self, kind, randn):
        torch.manual_seed(0)
        self.eager, self._randn = kind().to(randn(1)).eval(), randn
        self.model = pf.patch(copy.deepcopy(self.eager), graphs=True)
        self.replays(SETTLED)

    def replays(self, calls, rows=20):
        """Holds each call to eager's. Returns the names of what was replayed, with their counts."""
        before, inputs = counts(self.model), [self._randn(rows, 32) for _ in range(calls)]
        for ours, its in [(self.model(x), self.eager(x)) for x in inputs]:
            assert_identical(*(torch.cat(x) if type(x) is tuple else x for x in (ours, its)))
        made = (counts(self.model) - before).items()
        return {name: n for (name, kernel, _), n in made if kernel == "graph_replay"}


@pytest.fixture
def pair(randn):
    return Pair(Stack, randn)


@pytest.fixture
def events(monkeypatch):
    """Lists each replay and each run of guards, from when it is first asked for."""
    made, around, find = [], buffers.Buffers.around, joints.Tracer.find
    monkeypatch.setattr(buffers.Buffers, "around", lambda *a: made.append("replay") or around(*a))
    monkeypatch.setattr(joints.Tracer, "find", lambda *a: made.append("guards") or find(*a))
    return made


def test_one_replay_serves_a_call_and_starts_before_its_guards(pair, events):
    assert pair.replays(2) == {"Stack": 2}
    assert events == ["replay", "guards"] * 2


def replace_weight(model):
    model.blocks[1].up.weight = nn.Parameter(-model.blocks[1].up.weight)


CHANGES = {
    "a weight in place": lambda model: model.blocks[1].up.weight.mul_(2),
    "a weight": replace_weight,
    "the order": lambda model: model.blocks.append(model.blocks.pop(0)),
    "a number": lambda model: setattr(model.blocks[1], "scale", 0.25),
    "a hook": lambda model: model.blocks[1].register_forward_hook(lambda *call: call[2] * 3),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_followed(change, pair):
    for each in (pair.eager, pair.model):
        CHANGES[change](each)
    assert pair.replays(2).get("Stack", 0) == 2 * (change == "a weight in place")
    pair.replays(SETTLED)
    assert ("Stack" in pair.replays(1)) == (change != "a hook")


def test_a_global_of_the_loop_is_followed(pair, monkeypatch):
    monkeypatch.setitem(globals(), "SHIFT", 2.0)
    assert pair.replays(2) == {"Block": 4}


@pytest.mark.parametrize("how", [pytest.param("replaced", marks=pytest.mark.gpu), "resized"])
def test_no_replay_starts_on_memory_that_was_freed(how, pair, events):
    """A simulated graph keeps its weights alive."""
    weight = pair.model.blocks[1].up.weight
    values, storage = weight.clone(), weakref.ref(weight.untyped_storage())
    if how == "replaced":
        weight.data = values
        gc.collect()
        assert storage() is None
    else:
        storage().resize_(2 * storage().nbytes())
    pair.replays(1)
    assert events[0] == "guards"


def test_no_replay_starts_where_a_stale_graph_could_fail(randn, device):
    class Embedded(Stack):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(8, 32)

        def forward(self, times, scale):
            return super().forward(self.table((times * scale).long()))

    eager, times = Embedded().to(randn(1)), torch.linspace(0, 1, 20, device=device)
    model = pf.patch(copy.deepcopy(eager), graphs=True)
    for _ in range(SETTLED):
        assert_identical(model(times, 7), eager(times, 7))
    assert any(name == "Embedded" for name, _, _ in counts(model))
    assert_identical(model(times * 7, 1), eager(times * 7, 1))


def test_a_replay_starts_on_integers_that_are_no_indices(randn, device, events):
    eager, x, time = Timed().to(randn(1)), randn(20, 32), torch.tensor(5, device=device)
    model = pf.patch(copy.deepcopy(eager), graphs=True)
    for step in range(SETTLED):
        events.clear()
        assert_identical(model(x, time + step), eager(x, time + step))
    assert events == ["replay", "guards"]


def test_a_new_shape_is_replayed_by_blocks_until_it_too_is_joined(pair):
    assert pair.replays(6, rows=24).keys() == {"Block"}
    pair.replays(8, rows=24)
    assert pair.replays(1, rows=24) == {"Stack": 1}
    assert pair.replays(1, rows=28) == {}
    pair.replays(3, rows=28)
    assert pair.replays(1, rows=28) == {"Stack": 1}


class Noting(Stack):
    def forward(self, x):
        for block in self.blocks:
            x = block(x)
            self.seen.append(len(x))
        return x


class Drawing(Stack):
    def forward(self, x):
        return super().forward(x) + (torch.rand_like(x) > 2)


class Viewing(Stack):
    def forward(self, x):
        return super().forward(x), x[:1]


@pytest.mark.parametrize("kind", [Noting, Drawing, Viewing])
def test_a_loop_that_cannot_be_replayed_keeps_its_blocks_graphs(kind, randn):
    pair = Pair(kind, randn)
    assert pair.replays(1) == {"Block": 2}
    assert pair.model.seen == pair.eager.seen


def test_a_loop_that_cannot_be_traced_is_tried_once(randn):
    pair = Pair(Noting, randn)
    pair.replays(20)
    assert pf.report(pair.model).to_dict()["traces"]["count"] == 2


def noted(forward):
    @functools.wraps(forward)
    def wrapper(self, x):
        try:
            return forward(self, x)
        finally:
            self.seen.append(forward.__code__.co_name)

    return wrapper


class Decorated(Stack):
    @noted
    @noted
    def forward(self, x):
        return super().forward(x)


class Reading(Stack):
    def forward(self, x):
        x = x * 2
        self.seen.append(x.sum().item())
        for block in self.blocks:
            x = block(x) + SHIFT
        return x


@pytest.mark.parametrize("kind", [Decorated, Reading])
def test_what_must_stay_python_runs_around_the_joined_loop(kind, randn):
    pair = Pair(kind, randn)
    assert pair.replays(2) == {kind.__name__: 2}
    assert pair.model.seen == pair.eager.seen


def test_a_split_follows_new_code(randn, monkeypatch):
    pair = Pair(Reading, randn)
    monkeypatch.setattr(Reading.forward, "__code__", Stack.forward.__code__)
    pair.replays(SETTLED)
    assert pair.replays(1) == {"Reading": 1}


class Masked(Stack):
    def forward(self, x, mask):
        if not mask.bool().all():
            x = x * mask
        for block in self.blocks:
            x = block(x) + SHIFT
        return x


class Overwriting(Stack):
    def change(self, mask):
        mask[:1] = 1

    def forward(self, x, mask):
        mask = mask + 0
        self.change(mask)
        if not mask.bool().all():
            x = x * 3
        for block in self.blocks:
            x = block(x) + SHIFT
        return x


class Dropping(Overwriting):
    def change(self, mask):
        F.dropout(mask, training=False)[:1] = 1


@pytest.mark.parametrize("kind", [Masked, Overwriting, Dropping])
def test_a_branch_on_a_mask_is_asked_before_each_replay(kind, randn):
    eager = kind().to(randn(1))
    model, masks = pf.patch(copy.deepcopy(eager), graphs=True), torch.ones_like(randn(3, 20, 1))
    masks[1, 0] = masks[2, 1] = 0
    for index in [0] * SETTLED + [0, 1, 2] * SETTLED + [0, 1, 2]:
        before, x = counts(model), randn(20, 32)
        assert_identical(model(x, masks[index]), eager(x, masks[index]))
    made = {(name, kernel) for name, kernel, _ in counts(model) - before}
    assert made == {(kind.__name__, "graph_replay")}


def test_a_tensor_of_the_models_own_is_told_from_others(randn):
    class Guided(Stack):
        def __init__(self):
            super().__init__()
            self.register_buffer("null", torch.ones(32))

        def forward(self, x, conditions):
            for condition, _ in conditions:
                x = x + self.null if condition is self.null else x * condition
            return super().forward(x + self.null)

    eager, x = Guided().to(randn(1)), randn(20, 32)
    model = pf.patch(copy.deepcopy(eager), graphs=True)
    for _ in range(SETTLED):
        model(x, [(randn(32), 2)])
    assert any(name == "Guided" for name, _, _ in counts(model))
    assert_identical(model(x, [(model.null, 2)]), eager(x, [(eager.null, 2)]))


class Timed(Stack):
    def forward(self, x, time):
        return super().forward(x + time)


def test_a_number_that_keeps_changing_leaves_the_blocks_their_graphs(randn):
    eager, x = Timed().to(randn(1)), randn(20, 32)
    model = pf.patch(copy.deepcopy(eager), graphs=True)
    for time in range(30):
        before = counts(model)
        assert_identical(model(x, time), eager(x, time))
    assert [(name, n) for (name, _, _), n in (counts(model) - before).items()] == [("Block", 2)]


@pytest.mark.parametrize("when", [8, 9])
def test_a_bad_request_does_not_end_joining(when, randn, device):
    class Embedded(Stack):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(8, 32)

        def forward(self, ids):
            return super().forward(self.table(ids))

    model, ids = pf.patch(Embedded().to(randn(1)), graphs=True), torch.arange(8, device=device)
    for call in range(25):
        if call == when:
            with pytest.raises((IndexError, RuntimeError)):
                model(ids + 8 if device.type == "cpu" and when == 9 else ids.float())
        else:
            before = counts(model)
            model(ids)
    assert [name for name, _, _ in counts(model) - before] == ["Embedded"]


def test_a_result_is_asked_nothing(randn):
    class Named(dict):
        __getattr__ = dict.__getitem__

    class Naming(Stack):
        def forward(self, x):
            return super().forward(x), Named()

    model, x = pf.patch(Naming().to(randn(1)), graphs=True), randn(20, 32)
    results = [model(x)[0] for _ in range(10)]
    assert_identical(results[-1], results[0])
    assert any(kernel == "graph_replay" for _, kernel, _ in counts(model))


def test_an_inner_owner_waits_for_the_outer_ones_trace(randn):
    class Outer(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = Stack(), Stack()

        def forward(self, x):
            return self.second(self.first(x) * 0.5)

    pair = Pair(Outer, randn)
    assert pair.replays(1) == {"Outer": 1}
    assert pf.report(pair.model).to_dict()["traces"]["count"] == 2


def test_blocks_that_gain_nothing_alone_are_still_joined(randn, monkeypatch):
    monkeypatch.setattr(traces, "measure_gain", lambda *contenders: 1.02)
    assert Pair(Stack, randn).replays(1) == {"Stack": 1}


def test_a_shape_whose_capture_fails_is_left_to_the_blocks(pair, monkeypatch):
    def captured(replayer, form, inputs, *rest, stock=traces.Replayer._captured):
        if replayer._name == "Stack" and 24 in [x for x in inputs if type(x) is int]:
            raise RuntimeError("refused")
        return stock(replayer, form, inputs, *rest)

    monkeypatch.setattr(traces.Replayer, "_captured", captured)
    pair.replays(SETTLED + 4, rows=24)
    assert pair.replays(1, rows=24) == {"Block": 2}
    assert pair.replays(5) == {"Stack": 1}


@pytest.mark.parametrize("name", ["bert-base", "clip-l-text", "t5-xxl", UNET])
def test_a_library_models_whole_call_is_one_replay(name, device):
    eager, expected = ZOO[name](Builder(str(device), tiny=True))
    model, run = ZOO[name](Builder(str(device), tiny=True, original=eager))
    pf.patch(model, graphs=True)
    for _ in range(13):
        before = counts(model)
        assert_identical(run(), expected())
    made = [kernel for _, kernel, _ in (counts(model) - before).elements()]
    most = 1 if compat.RELEASE >= (2, 11) else 2  # an older Dynamo cannot make their output
    assert made in (["graph_replay"], ["graph_replay"] * most)


def test_strict_mode_keeps_to_the_blocks(pair):
    with pf.mode("auto", strict=True):
        assert pair.replays(4).keys() == {"Block"}


def test_a_call_that_cannot_be_traced_leaves_the_others_joined(pair):
    hooks = [
        x.blocks[0].up.register_forward_hook(lambda *_: None) for x in (pair.eager, pair.model)
    ]
    pair.replays(10)
    for hook in hooks:
        hook.remove()
    assert pair.replays(1) == {"Stack": 1}


def test_a_copys_inner_owner_need_not_fuse(randn):
    class Plain(nn.Linear):
        def __init__(self):
            super().__init__(32, 32)
            self.inner = nn.Linear(32, 32)

        def forward(self, x):
            return self.inner(x)

    model = nn.Sequential(nn.Sequential(Plain(), Plain()), Stack()).to(randn(1))
    x, twin = randn(20, 32), copy.deepcopy(pf.patch(copy.deepcopy(model), graphs=True))
    with pf.mode("auto", strict=True):
        assert_identical(twin(x), model(x))


def test_a_busy_gpu_gets_no_such_trace(randn, monkeypatch):
    monkeypatch.setattr(waiting.Pace, "waits_for_host", lambda pace: False)
    assert Pair(Stack, randn).replays(1) == {"Block": 2}


def test_a_finished_warm_up_gets_no_such_trace(randn):
    model, x = pf.patch(Stack().to(randn(1)), graphs=True), randn(20, 32)
    expected = model(x)
    with torch.compiler.set_stance("fail_on_recompile"):
        for _ in range(SETTLED):
            assert_identical(model(x), expected)
    assert pf.report(model).to_dict()["traces"]["count"] == 1


def test_a_block_that_is_unpatched_stays_eager(pair):
    pf.unpatch(pair.model.blocks[0])
    pair.replays(SETTLED)
    assert pair.replays(1) == {"Block": 1}


def test_threads_get_their_own_answers(pair, randn):
    def call(x):
        with torch.no_grad():
            return pair.model(x)

    inputs = randn(12, 20, 32)
    with ThreadPoolExecutor(3) as threads:
        for x, ours in zip(inputs, [*threads.map(call, inputs)], strict=True):
            assert_identical(ours, pair.eager(x))


def test_inference_mode_may_come_and_go(pair):
    with torch.inference_mode():
        pair.replays(SETTLED)
        assert pair.replays(1) == {"Stack": 1}
    assert pair.replays(1) == {"Stack": 1}


def test_a_replaced_list_goes_although_its_trace_is_not_asked_again(pair, randn):
    pair.model.tables = [randn(4)]
    pair.replays(8)
    pair.replays(SETTLED + 4, rows=24)
    table = weakref.ref(pair.model.tables[0])
    pair.model.tables = []
    assert pair.replays(1, rows=24) == {"Stack": 1}
    assert table() is None


def test_the_weights_go_with_the_model(randn):
    model = Pair(Stack, randn).model
    weight = weakref.ref(model.blocks[0].up.weight.untyped_storage())
    del model
    gc.collect()
    assert weight() is None
