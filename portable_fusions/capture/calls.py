"""What each call in a graph that Dynamo traced does to memory, as far as the compiler must know."""

from __future__ import annotations

import enum
import operator
from typing import Any

import torch
from torch.fx import Node

from portable_fusions import backends, device
from portable_fusions.compat import namespaces, traced_value
from portable_fusions.compiler.lowering import LOWERINGS
from portable_fusions.spec import PLAIN


class Kind(enum.Enum):
    VIEW = enum.auto()  # always one, so it may be taken later, or more than once
    SIZE = enum.auto()
    COMPUTES = enum.auto()  # by the compiler's primitives, or returns its argument
    WRITES = enum.auto()  # the same, in place
    READS = enum.auto()  # eager's, and it changes no tensor and no setting
    UNKNOWN = enum.auto()


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_VIEWS = _words(
    "getitem chunk split split_with_sizes unbind view view_as expand expand_as squeeze unsqueeze "
    "unflatten narrow select permute transpose t T mT numpy_T swapaxes movedim view_as_real "
    "view_as_complex broadcast_to tensor_split"
)
_RETURNS_ITS_ARGUMENT = _words(
    "reshape reshape_as flatten contiguous to type type_as float half bfloat16 long int bool short "
    "byte char dropout pos"
)
# Python's spellings of what eager does with primitives alone.
_COMPOSITES = _words(
    "truediv true_divide divide multiply subtract negative square clip max min and or xor invert "
    "concat concatenate pad repeat_interleave layer_norm rms_norm norm normalize rtruediv radd "
    "rmul rpow greater greater_equal less less_equal not_equal hstack vstack linalg_norm "
    "special_erf special_expit"
)
_IN_PLACE_OPERATORS = _words("iadd isub imul itruediv ipow iand ior ixor setitem")
_COMPILED = _VIEWS | _RETURNS_ITS_ARGUMENT | _COMPOSITES | _IN_PLACE_OPERATORS
_READ_ONLY = _words(
    "linear matmul mm bmm addmm baddbmm einsum scaled_dot_product_attention conv1d conv2d conv3d "
    "softmax log_softmax group_norm interpolate arange outer polar cumsum sort topk argmax gather "
    "repeat roll flip triu tril real imag data detach"
)
_TRANSPOSES = torch.ops.aten.numpy_T, torch.ops.aten.mT  # `.T` and `.mT`, from torch 2.14 on
_SIZES = torch.SymInt, torch.SymFloat, torch.SymBool, torch.Size, int, float


def name_of(node: Node) -> str:
    return str(getattr(node.target, "__name__", node.target))


def tensors_of(node: Any) -> list[torch.Tensor]:
    value = traced_value(node)
    values = value if isinstance(value, tuple | list) else [value]
    return [each for each in values if isinstance(each, torch.Tensor)]


def is_alias(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.layout == b.layout == torch.strided and a.untyped_storage() is b.untyped_storage()


def returns_new_memory(node: Node) -> bool:
    if name_of(node) == "dropout":  # which a trace takes for a copy
        return _has_effect(node, "dropout")
    given = [tensor for each in node.all_input_nodes for tensor in tensors_of(each)]
    return any(not any(is_alias(made, each) for each in given) for made in tensors_of(node))


def kind_of(node: Node) -> Kind:
    if node.op in ("placeholder", "get_attr"):
        return Kind.READS
    if not _is_torchs(node) or "out" in node.kwargs:
        return Kind.UNKNOWN
    stem = node.args[1] if node.target is getattr else name_of(node).strip("_")
    operands = [tensor for each in node.all_input_nodes for tensor in tensors_of(each)]
    if isinstance(traced_value(node), _SIZES) and (not operands or stem in ("size", "numel")):
        return Kind.SIZE
    if stem == "item" and _is_float_argument(node.args[0]):
        return Kind.SIZE
    is_in_place = _is_in_place(node, str(stem))
    if stem in _READ_ONLY and not is_in_place:
        return Kind.READS
    if not (stem in LOWERINGS or stem in _COMPILED) or _has_effect(node, str(stem)):
        return Kind.UNKNOWN
    if not _is_compiled(node, str(stem), operands):
        return Kind.UNKNOWN if is_in_place else Kind.READS
    return Kind.WRITES if is_in_place else Kind.VIEW if stem in _VIEWS else Kind.COMPUTES


def _is_float_argument(node: Any) -> bool:
    """Dynamo passes a float that changes as a tensor."""
    value = traced_value(node)
    is_scalar = (value.dtype, value.device.type, value.ndim) == (torch.float64, "cpu", 0)
    return bool(node.op == "placeholder" and is_scalar)


def _is_torchs(node: Node) -> bool:
    if node.op != "call_function":
        return node.op == "call_method"
    is_pythons = node.target is getattr or node.target in vars(operator).values()
    is_public = namespaces.home_of(node.target) == "torch" and not namespaces.is_raw_op(node.target)
    return is_pythons or is_public or node.target in _TRANSPOSES


def _is_in_place(node: Node, stem: str) -> bool:
    """By its name, or by a flag such as ``inplace``, which shows in its result."""
    name, is_operator = name_of(node), node.target in (operator.and_, operator.or_)
    if stem in _IN_PLACE_OPERATORS or (
        name.endswith("_") and name[-2:] != "__" and not is_operator
    ):
        return True
    may_alias = stem in _VIEWS or stem in _RETURNS_ITS_ARGUMENT or stem in _READ_ONLY
    return not may_alias and bool(tensors_of(node)) and not returns_new_memory(node)


def _argument(node: Node, position: int, name: str, default: Any) -> Any:
    return node.args[position] if position < len(node.args) else node.kwargs.get(name, default)


def _has_effect(node: Node, stem: str) -> bool:
    if stem == "dropout":
        is_training = _argument(node, 2, "training", True) is not False
        return is_training and _argument(node, 1, "p", 0.5) != 0
    return stem == "embedding" and _argument(node, 3, "max_norm", None) is not None


def _is_compiled(node: Node, stem: str, operands: list[torch.Tensor]) -> bool:
    """Whether it is fit to be recorded: no value steers it, and autograd need not know of it."""
    made = operands[:1] if stem == "setitem" else tensors_of(node)
    everything = [*made, *operands]
    if not made or len({tensor.device for tensor in everything}) > 1:
        return False
    if backends.refusal(device.of(made[0].device)) or any(tensor.requires_grad for tensor in made):
        return False
    if any(tensor.layout != torch.strided or not _is_plain(tensor) for tensor in everything):
        return False
    if stem in ("getitem", "setitem"):
        return _is_basic(node.args[1]) and (stem == "setitem" or not returns_new_memory(node))
    if stem in _VIEWS:
        is_steered = not stem.endswith("_as") and any(map(tensors_of, node.all_input_nodes[1:]))
        keeps_dtype = made[0].dtype.to_real() == operands[0].dtype.to_real()
        return keeps_dtype and not is_steered and not returns_new_memory(node)
    is_one_tensor = isinstance(traced_value(node), torch.Tensor)
    return is_one_tensor and (stem != "repeat_interleave" or len(operands) == 1)


def _is_plain(traced: torch.Tensor) -> bool:
    return type(traced) in PLAIN or type(traced).__name__ == "FakeTensor"


def _is_basic(index: Any) -> bool:
    if type(index) is tuple:
        return all(map(_is_basic, index))
    if isinstance(index, slice):
        return all(map(_is_basic, (index.start, index.stop, index.step)))
    return (
        index is None
        or index is ...
        or type(traced_value(index) if isinstance(index, Node) else index) in (int, torch.SymInt)
    )
