import importlib
import threading
from unittest import mock

import pytest
import torch

import portable_fusions as pf
from portable_fusions.compat import launching
from portable_fusions.kernels import launcher, threads
from portable_fusions.kernels.launcher import Binary
from portable_fusions.spec import Launch, Pointer
from tests.support.checks import EAGER, OPS, arguments, assert_fused, assert_identical


@pytest.fixture
def toolchain(monkeypatch):
    monkeypatch.setattr(launcher, "check_toolchain", lambda target: None)


def run_twice(source):
    pointers = Pointer("out", 0, torch.float32), Pointer("x", 8, torch.float16)
    launch = Launch(source, 3, pointers, (0.5, 5), {"num_warps": 4}, {"BLOCK": 8})
    binary = Binary(launch, mock.Mock(raw_stream=lambda: 77), "hip")
    for _ in range(2):
        binary.run(launch, {"out": 1000, "x": 2000})


def compile_ahead(source, **constants):
    Binary(Launch(source, 1, (), (), {}, constants), mock.MagicMock(), "hip").compile_ahead()


@pytest.mark.usefixtures("toolchain")
def test_the_compiled_kernel_is_kept_and_given_pointers():
    source = mock.MagicMock()
    run_twice(source)
    compiled = source.warmup.return_value
    handles = (3, 1, 1, 77, compiled.function, compiled.packed_metadata, None, None, None)
    launch = mock.call(*handles, 1000, 2008, 0.5, 5, 8)
    assert source.warmup.call_count == 1
    assert compiled.run.call_args_list == [launch, launch]


@pytest.mark.parametrize("scratch", [0, 64])
def test_a_direct_call_ends_as_the_launchers_own(scratch):
    driver = pytest.importorskip("triton.backends.nvidia.driver")
    run = object.__new__(driver.CudaLauncher)
    numbers = {"global_scratch_size": scratch, "profile_scratch_size": 0, "num_ctas": 1}
    named = "launch_cooperative_grid", "launch_pdl", "global_scratch_align", "profile_scratch_align"
    vars(run).update({each: each for each in (*named, "arg_annotations", "kernel_signature")})
    vars(run).update(numbers, launch=mock.Mock(), gsan_enabled=False)
    compiled = mock.Mock(run=run)
    start, handles = launching.direct_call(compiled)(3)
    with mock.patch.object(driver, "_allocation"), mock.patch.object(driver, "triton"):
        start(77, *handles, 1000, 0.5)
        run(3, 1, 1, 77, compiled.function, compiled.packed_metadata, None, None, None, 1000, 0.5)
    ours, its_own = run.launch.call_args_list
    assert ours == its_own


@pytest.mark.usefixtures("toolchain")
def test_a_triton_that_differs_gets_the_ordinary_launch():
    source = mock.MagicMock()
    source.warmup.return_value.run.side_effect = TypeError
    run_twice(source)
    launches = source[3,].call_args_list
    assert launches == [mock.call(mock.ANY, mock.ANY, 0.5, 5, 8, num_warps=4)] * 2
    pointers = [(each.data_ptr(), each.dtype) for each in launches[1].args[:2]]
    assert pointers == [(1000, torch.float32), (2008, torch.float16)]


@pytest.mark.usefixtures("toolchain")
@pytest.mark.parametrize("is_loaded", [False, True])
def test_launchers_are_built_side_by_side_and_none_is_loaded_meanwhile(is_loaded, monkeypatch):
    together, may_end = threading.Barrier(3, timeout=60), threading.Event()
    source = mock.MagicMock()
    source.warmup.return_value.module = object() if is_loaded else None
    driver = mock.Mock(launcher_cls=lambda *a: (together.wait(), may_end.wait(60)))
    monkeypatch.setattr(launching, "_driver", lambda: driver)
    builders = [threading.Thread(target=launching.launchers.build, args=[source]) for _ in range(2)]
    user = threading.Thread(target=run_twice, args=[source])
    for thread in builders:
        thread.start()
    together.wait()
    user.start()
    user.join(30 if is_loaded else 0.2)
    early = source.warmup.return_value.run.call_count
    may_end.set()
    user.join()
    assert (early, source.warmup.return_value.run.call_count) == (2 * is_loaded, 2)


def test_triton_is_hashed_once_while_it_starts_and_before_any_compile(monkeypatch):
    threads.finish()
    events, has_started = [], threading.Event()
    monkeypatch.setattr(launcher, "check_toolchain", lambda target: has_started.set())
    monkeypatch.setattr(launching, "hash_triton", lambda: events.append(has_started.wait(30)))
    monkeypatch.setattr(launching, "_driver", mock.Mock())
    source = mock.Mock(warmup=lambda *a, **k: events.append("compile"))
    for block in (8, 16):
        compile_ahead(source, BLOCK=block)
    threads.finish()
    assert events == [True, "compile", "compile"]


def test_a_launcher_is_built_while_its_kernel_compiles(monkeypatch):
    together, met = threading.Barrier(2, timeout=30), []
    monkeypatch.setattr(launcher, "check_toolchain", lambda target: None)
    monkeypatch.setattr(launching, "hash_triton", lambda: None)
    driver = mock.Mock(launcher_cls=lambda src, metadata: metadata or met.append(together.wait()))
    monkeypatch.setattr(launching, "_driver", lambda: driver)
    source = mock.Mock(params=[], warmup=lambda *a, **k: met.append(together.wait()))
    compile_ahead(source)
    threads.finish()
    assert sorted(met) == [0, 1]


@pytest.mark.parametrize(
    ("kind", "mode", "hashes"), [("cuda", "auto", 1), ("cuda", "off", 0), ("cpu", "auto", 0)]
)
def test_patching_a_block_on_a_gpu_begins_the_hash(kind, mode, hashes, device, monkeypatch):
    hash_triton = mock.Mock()
    monkeypatch.setattr(launching, "hash_triton", hash_triton)
    model, weight = torch.nn.Sequential(torch.nn.ReLU()), mock.Mock(device=torch.device(kind))
    model.parameters = lambda: iter([weight])
    threads.finish()
    with pf.mode(mode):
        pf.patch(model)
    threads.finish()
    assert hash_triton.call_count == hashes


@pytest.mark.usefixtures("device")
def test_triton_keeps_its_hash_where_it_is_looked_for():
    homes = [importlib.import_module(home) for home in launching._HOMES_OF_THE_HASH]
    assert any(hasattr(getattr(home, "triton_key", None), "cache_info") for home in homes)


@pytest.mark.gpu
@pytest.mark.parametrize("op", OPS)
def test_a_real_gpu_takes_the_direct_launch(op, monkeypatch, randn):
    monkeypatch.setattr(launcher, "_binaries", {})
    monkeypatch.delattr(Binary, "_start_ordinarily")
    for _ in range(2):
        assert_fused(op, *arguments(op, randn, 4, 512))
    assert any(binary.is_direct for binary in launcher._binaries.values())


@pytest.mark.gpu
def test_a_side_stream_is_respected(device, randn):
    module = torch.get_device_module(device)
    x, fresh, busy = randn(64, 512), randn(64, 512), randn(8192, 8192)
    assert_fused(pf.packed_swiglu, x)
    module.synchronize()
    with module.stream(module.Stream()):
        for _ in range(20):  # a launch on another stream would overtake the copy
            busy @ busy
        result = pf.packed_swiglu(x.copy_(fresh))
    module.synchronize()
    assert_identical(result, EAGER[pf.packed_swiglu](fresh))
