"""A patched module's ``forward`` is as good as the method, in copies and to other tools."""

import copy
import functools
import gc
import inspect
import pickle
import weakref

import pytest
import torch
from diffusers.hooks import HookRegistry, ModelHook

import portable_fusions as pf
from tests.support.programs import FUSED, Model, assert_alike, glu, llama


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(64))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return glu(x) * self.weight


class Stack(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = torch.nn.ModuleList([Model(Block())])
        self.last = Block()


@pytest.fixture(params=["alone", "in a model"])
def make(request, x):
    """Call it with ``patch`` for the patched module itself."""

    def make(patch):
        if request.param == "alone":
            return patch(Block().to(x))
        return patch(Stack().to(x)).last

    return make


def by_update(module):
    twin = object.__new__(type(module))
    vars(twin).update(vars(module))
    return twin


def by_items(module):
    twin = object.__new__(type(module))
    twin.__dict__ = dict(vars(module).items())
    return twin


def as_replica(module):
    return module._replicate_for_data_parallel()


def pickled(module):
    data = pickle.dumps(module)
    assert b"portable_fusions" not in data
    return copy.copy(pickle.loads(data))


@pytest.mark.parametrize(
    "way", [copy.copy, as_replica, by_update, by_items, copy.deepcopy, pickled]
)
def test_a_copy_runs_its_own_weights(way, make, x):
    def program(patch):
        module = make(patch)
        twin = way(module)
        twin._parameters = {"weight": module.weight * 2}
        return module(x), module(x), twin(x), twin.forward(x), sorted(vars(twin))

    assert FUSED in assert_alike(program)


def test_a_wrapper_that_shares_the_attributes_runs_its_own_forward(make, x):
    def program(patch):
        module = make(patch)
        wrapper = object.__new__(type("Wrapper", (type(module),), {"forward": lambda m, x: -x}))
        wrapper.__dict__ = module.__dict__
        return wrapper(x), module(x), module(x)

    assert FUSED in assert_alike(program)


def test_replicas_of_a_language_model_run_their_own_weights(device, unprobed):
    def replica(module):
        twin = as_replica(module)
        twin._modules = {name: replica(each) for name, each in module.named_children()}
        twin._parameters = {k: p if p is None else p / 2 for k, p in module._parameters.items()}
        return twin

    def program(patch):
        model = replica(patch(llama(device)))
        return model(torch.arange(3, device=device)[None], use_cache=False).logits

    assert_alike(program, functools.partial(pf.patch, graphs=True))


def test_a_deep_copy_with_hooks_outlives_the_original(make, x):
    def program(patch):
        module = make(patch)
        HookRegistry.check_if_exists_or_initialize(module).register_hook(ModelHook(), "idle")
        twin = copy.deepcopy(module)
        del module
        gc.collect()
        return twin(x), twin(x)

    assert FUSED in assert_alike(program)


@pytest.mark.parametrize(
    "then", [lambda f: f, copy.deepcopy, lambda f: pickle.loads(pickle.dumps(f))]
)
def test_a_kept_forward_keeps_its_weights(then, make, x):
    def program(patch):
        forward = then(make(patch).forward)
        gc.collect()
        return forward(x), forward(x), forward.__self__.weight

    assert_alike(program)


def test_a_forward_that_was_kept_outlives_unpatch(make, x):
    def program(patch):
        module = make(patch)
        forward = module.forward
        pf.unpatch(module).weight = torch.nn.Parameter(module.weight * 2)
        del module
        return forward(x)

    assert_alike(program)


def test_a_module_is_freed_at_once(make, request):
    request.addfinalizer(gc.enable)
    gc.disable()
    weight = weakref.ref(make(pf.patch).weight)
    assert weight() is None


def test_it_looks_like_the_method(make):
    module = make(pf.patch)
    forward, function = module.forward, type(module).forward
    assert inspect.ismethod(forward)
    assert weakref.WeakMethod(forward)().__self__ is module
    assert (forward.__self__, forward.__func__, forward.__name__) == (module, function, "forward")
    assert list(inspect.signature(forward).parameters) == ["x"]
    assert inspect.getsource(forward) == inspect.getsource(function)


TOOLS = {
    "export": lambda m, x: torch.export.export(m, (x,)).module(),
    "strict export": lambda m, x: torch.export.export(m, (x,), strict=True).module(),
    "script": lambda m, x: torch.jit.script(m),
    "trace": lambda m, x: torch.jit.trace(m, (x,)),
    "fx": lambda m, x: torch.fx.symbolic_trace(torch.nn.Sequential(m)),
    "compile": lambda m, x: torch.compile(m, backend="eager", fullgraph=True),
    "compile forward": lambda m, x: torch.compile(m.forward, backend="eager", fullgraph=True),
    "functional": lambda m, x: functools.partial(torch.func.functional_call, m, {"weight": x[0]}),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("tool", TOOLS)
def test_torchs_tools_take_it_and_leave_it_patched(tool, make, x):
    if tool == "strict export" and torch.__version__ < "2.9":
        pytest.skip("it refuses any module with a forward of its own")

    def program(patch):
        module = make(patch)
        made = TOOLS[tool](module, x)
        with torch.jit.optimized_execution(False):  # which would fuse a second call
            return made(x), module(x), module(x)

    assert FUSED in assert_alike(program)
