"""Intel's SPIR-V of the pointwise kernels, run on its OpenCL runtime for CPUs, against eager."""

import re

import numpy as np
import pytest
import torch

from ci.native import building
from portable_fusions import bits
from portable_fusions.spec import DTYPES, dtype_name

pytestmark = pytest.mark.opencl

LANES = 16  # with 32, the runtime takes minutes to build a kernel
ARITHMETIC = ["gated_residual", "gated_residual_fp32", "modulate", "copy", "rope"]
ACTIVATIONS = ["swiglu", "packed_swiglu", "geglu", "gelu_tanh"]


@pytest.fixture(scope="module")
def queue():
    import pyopencl as cl

    [platform] = (each for each in cl.get_platforms() if each.name == "Intel(R) OpenCL")
    context = cl.Context(platform.get_devices())
    yield cl.CommandQueue(context)
    del context  # the queue alone does not keep it alive


@pytest.fixture
def as_sycl(queue, monkeypatch):
    """Gives eager the activations of an Intel GPU: its formulas, on the runtime's built-ins."""
    import pyopencl as cl

    def activation(formula):
        source = f"""#pragma OPENCL FP_CONTRACT OFF
        kernel void f(global float *xs) {{
            float x = xs[get_global_id(0)];
            xs[get_global_id(0)] = {formula};
        }}"""
        program = cl.Program(queue.context, source).build("-cl-fp32-correctly-rounded-divide-sqrt")
        kernel = cl.Kernel(program, "f")

        def apply(x, approximate=None):
            wide = x.to(torch.float32, copy=True).contiguous()
            buffer = _as_opencl(cl, queue, wide)
            kernel(queue, (wide.numel(),), None, buffer)
            cl.enqueue_copy(queue, wide.numpy(), buffer)
            return wide.to(x.dtype)

        return apply

    gelu = "0.5f * x * (1 + tanh(0.7978845608028654f * fma(0.044715f, x * x * x, x)))"
    monkeypatch.setattr(torch.nn.functional, "silu", activation("x / (1 + exp(-x))"))
    monkeypatch.setattr(torch.nn.functional, "gelu", activation(gelu))


def results(queue, name, dtype, **changes):
    """The kernel's result beside eager's, for each of the gate's probes."""
    import pyopencl as cl
    from triton._C.libtriton import intel

    case, programs = building.case("pvc", name, dtype), {}
    for tensors, scalars in case.op.probes(dtype, 128):
        example, _ = case.op.example(lambda *shape: torch.empty(shape, dtype=dtype), 1, 128)
        given = tuple(t.to(e.dtype).contiguous() for t, e in zip(tensors, example, strict=True))
        compiled = case.build((given, scalars), threads_per_warp=LANES, **changes)
        if compiled.hash not in programs:  # the CPU's runtime lacks the capability of this one
            code = re.sub(r" !max_work_group_size !\d+", "", compiled.asm["llir"])
            spirv, entry = intel.translate_to_spirv(code)
            programs[compiled.hash] = cl.Kernel(cl.Program(queue.context, spirv).build(), entry)

        launch, arguments = case.planned((given, scalars))
        values = [_as_opencl(cl, queue, each) for each in (*arguments, *launch.numbers)]
        values += [cl.LocalMemory(compiled.metadata.shared)] if compiled.metadata.shared else []
        group = compiled.metadata.num_warps * LANES
        programs[compiled.hash](queue, (launch.programs * group,), (group,), *values)
        cl.enqueue_copy(queue, bits.as_integers(arguments[0]).numpy(), values[0])
        yield arguments[0], case.op.eager(*given, *scalars)


def _as_opencl(cl, queue, value):
    if not isinstance(value, torch.Tensor):
        return np.int32(value) if isinstance(value, int) else np.float32(value)
    if not value.numel():
        return None
    host = bits.as_integers(value).numpy()
    return cl.Buffer(queue.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=host)


@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)
@pytest.mark.parametrize("name", ARITHMETIC)
def test_arithmetic_has_eagers_bits(name, dtype, queue):
    assert {bits.count_differences(*pair) for pair in results(queue, name, dtype)} == {0}


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=dtype_name)
@pytest.mark.parametrize("name", ["swiglu", "swiglu:sycl", "packed_swiglu"])
def test_a_16_bit_silu_has_the_bits_of_the_cpus_own_eager(name, dtype, queue):
    assert {bits.count_differences(*pair) for pair in results(queue, name, dtype)} == {0}


@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_have_the_bits_of_eagers_formulas_on_this_runtime(name, dtype, queue, as_sycl):
    pairs = results(queue, f"{name}:sycl", dtype)
    assert {bits.count_differences(*pair) for pair in pairs} == {0}


def test_control_with_libdevices_tanh(queue, as_sycl):
    assert any(bits.count_differences(*pair) for pair in results(queue, "gelu_tanh", torch.float32))


def test_control_with_a_plain_cast(queue):
    pairs = results(queue, "gated_residual", torch.bfloat16, GUARD="none")
    assert max(bits.count_differences(ours, eagers) / ours.numel() for ours, eagers in pairs) > 0.1
