"""Intel's SPIR-V of the pointwise kernels, run on its OpenCL runtime for CPUs, against eager.

The gate's own probes supply the data and the verdict.
"""

import functools
import re
import types

import numpy as np
import pytest
import torch

from ci.native import building
from portable_fusions.spec import DTYPES, dtype_name
from portable_fusions.verify import gate, probes
from tests.support.eager import ops

pytestmark = pytest.mark.opencl

LANES = 16  # with 32, the runtime takes minutes to build a kernel
CPU = types.SimpleNamespace(handle=torch.device("cpu"))
NUMBERS = {"i32": np.int32, "i64": np.int64, "fp32": np.float32}
ARITHMETIC = ["gated_residual", "gated_residual_fp32", "modulate", "copy", "rope", "half_rope"]
ACTIVATIONS = ["swiglu", "packed_swiglu", "geglu", "gelu_tanh", "gelu", "softplus", "mish"]


@pytest.fixture(scope="module")
def queue():
    import pyopencl as cl

    [platform] = (each for each in cl.get_platforms() if each.name == "Intel(R) OpenCL")
    context = cl.Context(platform.get_devices())
    yield cl.CommandQueue(context)
    del context  # the queue alone does not keep it alive


@pytest.fixture(autouse=True)
def launches_go_to_opencl(queue, monkeypatch):
    monkeypatch.setattr(gate, "run", lambda where, launch, memory: run(queue, launch, memory))


@pytest.fixture
def as_sycl(queue, monkeypatch):
    """Gives eager the math library of an Intel GPU: the runtime's built-ins."""
    for name in [*vars(ops.MATH)]:
        monkeypatch.setattr(ops.MATH, name, functools.partial(built_in, queue, name))


def built_in(queue, name, values):
    import pyopencl as cl

    source = f"kernel void f(global float *x) {{ x += get_global_id(0); *x = {name}(*x); }}"
    values = np.array(values, np.float32, order="C")
    buffer = cl.Buffer(queue.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=values)
    loaded(queue, source, "f")(queue, (values.size,), None, buffer)
    cl.enqueue_copy(queue, values, buffer)
    return values


@functools.cache
def loaded(queue, code, entry):
    import pyopencl as cl

    return cl.Kernel(cl.Program(queue.context, code).build(), entry)


def run(queue, launch, memory):
    import pyopencl as cl
    from triton._C.libtriton import intel

    compiled = building.build(launch, "pvc", threads_per_warp=LANES)
    # The CPU's runtime lacks the capability of this attribute.
    code = re.sub(r" !max_work_group_size !\d+", "", compiled.asm["llir"])
    kernel = loaded(queue, *intel.translate_to_spirv(code))

    assert not any(pointer.offset for pointer in launch.pointers)
    hosts = {p.buffer: memory[p.buffer].view(torch.uint8).numpy() for p in launch.pointers}
    copied = functools.partial(cl.Buffer, queue.context, cl.mem_flags.COPY_HOST_PTR)
    buffers = {key: copied(hostbuf=host) for key, host in hosts.items()}
    values = [buffers[pointer.buffer] for pointer in launch.pointers]
    kinds = [*compiled.src.signature.values()][len(values) :]
    values += [NUMBERS[kind](number) for kind, number in zip(kinds, launch.numbers, strict=True)]
    values += [cl.LocalMemory(compiled.metadata.shared)] if compiled.metadata.shared else []
    group = compiled.metadata.num_warps * LANES
    kernel(queue, (launch.programs * group,), (group,), *values)
    for key, host in hosts.items():
        cl.enqueue_copy(queue, host, buffers[key])


def check(sample):
    assert probes.check(sample.kernels[0], CPU, {}, is_twin=len(sample.kernels) > 1)


def with_libdevice(sample):
    request = sample.request.rejecting(use.question for use in sample.uses if use.question)
    [found] = request.samples()
    assert "libdevice." in found.launch.source
    return found


@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)
@pytest.mark.parametrize("name", ARITHMETIC)
def test_arithmetic_has_eagers_bits(name, dtype):
    check(building.sample("pvc", name, dtype))


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=dtype_name)
def test_a_16_bit_silu_has_eagers_bits_with_the_cpus_own_exp(dtype):
    sample = building.sample("pvc", "swiglu", dtype)
    check(sample)
    check(with_libdevice(sample))


@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_have_the_bits_of_eagers_formulas_on_this_runtime(name, dtype, as_sycl):
    check(building.sample("pvc", name, dtype))


def test_control_with_libdevices_tanh(as_sycl):
    sample = with_libdevice(building.sample("pvc", "gelu_tanh", torch.float32))
    with pytest.raises(gate.Mismatch):
        check(sample)


def test_control_with_a_plain_cast():
    sample = building.sample("pvc", "gated_residual", torch.bfloat16, guard="none")
    with pytest.raises(gate.Mismatch):
        check(sample)
