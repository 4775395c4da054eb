"""What each call in a graph that Dynamo traced does to memory, as far as the compiler must know."""

from __future__ import annotations

import enum
import math
import operator
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from portable_fusions import backends, device
from portable_fusions.compat import is_polynomial, namespaces, present_value, traced_value
from portable_fusions.compiler.lowering import LOWERINGS, PRODUCTS
from portable_fusions.runtime import opening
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
    "special_erf special_expit floordiv mod group_norm"
)
_IN_PLACE_OPERATORS = _words("iadd isub imul itruediv ipow iand ior ixor setitem")
_COMPILED = _VIEWS | _RETURNS_ITS_ARGUMENT | _COMPOSITES | _IN_PLACE_OPERATORS
_READ_ONLY = _words(
    "linear matmul mm bmm addmm baddbmm grouped_mm einsum scaled_dot_product_attention conv1d "
    "conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d softmax log_softmax "
    "interpolate arange outer polar cumsum sort topk argmax histc "
    "linalg_solve_triangular flip triu tril real imag data detach"
)
_BATCHED = _words("matmul scaled_dot_product_attention")
_MAY_ALIAS = _RETURNS_ITS_ARGUMENT | _words("einsum real imag data detach")
_PUTS = _words("setitem scatter_ scatter_add_ index_put_ index_copy_ index_add_")
_TRANSPOSES = torch.ops.aten.numpy_T, torch.ops.aten.mT  # `.T` and `.mT`, from torch 2.14 on
_LARGE = 2**22  # bytes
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


def bytes_written(node: Node) -> int:
    sizes = (math.prod(map(present_value, t.shape)) * t.element_size() for t in tensors_of(node))
    return sum(sizes) if returns_new_memory(node) else 0


def is_plain_pass(node: Node) -> bool:
    """Whether it is small, or its tensors all lie alike. Eager is as fast then as any kernel."""
    tensors = [tensor for each in (node, *node.all_input_nodes) for tensor in tensors_of(each)]
    layouts = {(*map(present_value, (*t.shape, *t.stride())),) for t in tensors if t.ndim}
    return len(layouts) < 2 or bytes_written(node) < _LARGE


def makes_its_own_memory(node: Node) -> bool:
    """For a call of a known kind: whatever the strides are when it runs."""
    tensors = [tensor for each in (node, *node.all_input_nodes) for tensor in tensors_of(each)]
    is_plain = all(each.layout == torch.strided and _is_plain(each) for each in tensors)
    is_call = node.op.startswith("call") and node.target is not getattr
    return is_call and is_plain and name_of(node) not in _MAY_ALIAS and returns_new_memory(node)


def only_puts(node: Node) -> bool:
    """Whether all that it does is to put values into its first argument, by indices."""
    tensors = [tensor for each in node.all_input_nodes for tensor in tensors_of(each)]
    is_put = is_torchs(node) and name_of(node) in _PUTS and bool(node.args)
    return is_put and all(map(_is_plain, tensors))


def kind_of(node: Node) -> Kind:
    if node.op in ("placeholder", "get_attr"):
        return Kind.READS
    if not is_torchs(node) or "out" in node.kwargs:
        return Kind.UNKNOWN
    stem = node.args[1] if node.target is getattr else name_of(node).strip("_")
    operands = [tensor for each in node.all_input_nodes for tensor in tensors_of(each)]
    if isinstance(traced_value(node), _SIZES) and (not operands or stem in ("size", "numel")):
        return Kind.SIZE
    if stem == "item" and _is_float_argument(node.args[0]):
        return Kind.SIZE
    is_in_place = _is_in_place(node, str(stem))
    if stem in _READ_ONLY and not is_in_place:
        return Kind.COMPUTES if _has_steps_inside(node, str(stem), operands) else Kind.READS
    if not (stem in LOWERINGS or stem in _COMPILED) or _has_effect(node, str(stem)):
        return Kind.UNKNOWN
    if not _is_compiled(node, str(stem), operands):
        return Kind.UNKNOWN if is_in_place else Kind.READS
    is_view = stem in _VIEWS and not returns_new_memory(node)
    return Kind.WRITES if is_in_place else Kind.VIEW if is_view else Kind.COMPUTES


def is_product(node: Node) -> bool:
    return bool(PRODUCTS.search(name_of(node)))


def _has_steps_inside(node: Node, stem: str, operands: list[torch.Tensor]) -> bool:
    if stem == "scaled_dot_product_attention" and _argument(node, 4, "dropout_p", 0) != 0:
        return False
    if stem == "interpolate":
        is_nearest = _argument(node, 3, "mode", "nearest") in ("nearest", "nearest-exact")
        return is_nearest and len(operands) == 1 and is_served(tensors_of(node), operands)
    if stem in ("conv2d", "conv3d") and name_of(node.all_input_nodes[0]) in (
        *LOWERINGS,
        *_COMPOSITES,
    ):
        return is_served(tensors_of(node), operands)  # its input may be written channels-last
    # Otherwise eager's way can depend on `requires_grad`, which a recording does not keep.
    is_batched = stem in _BATCHED and all(each.ndim > 3 for each in operands[:3])
    is_batched &= not any(each.requires_grad for each in operands)
    if not (is_batched or stem.startswith("conv")) or not is_served(tensors_of(node), operands):
        return False
    args, kwargs = map_arg((node.args, node.kwargs), traced_value)
    function: Any = getattr(torch.Tensor, stem) if node.op == "call_method" else node.target
    is_traced = type(operands[0]) not in PLAIN  # or else it would run one more time
    return is_traced and opening.has_steps_inside(lambda: function(*args, **kwargs), operands[0])


def has_open_index(node: Node) -> bool:
    """Whether it indexes by a number that changes from call to call, as a loop's counter does."""
    index = node.args[1] if node.target in (operator.getitem, operator.setitem) else ()
    parts = index if type(index) is tuple else [index]
    is_open = any(isinstance(traced_value(each), torch.SymInt) for each in parts)
    return is_open and _is_basic(index) and isinstance(traced_value(node.args[0]), torch.Tensor)


def follow_lengths(nodes: list[Node]) -> bool:
    """Whether some of their sizes are symbols, and all are polynomials of those."""
    numbers: list[Any] = []
    for node in nodes:
        value = traced_value(node)
        numbers += value if isinstance(value, tuple | list) else [value]
        numbers += [
            n for t in tensors_of(node) for n in (*t.shape, *t.stride(), t.storage_offset())
        ]
    symbols = [each for each in numbers if isinstance(each, torch.SymInt | torch.SymBool)]
    wraps = any(name_of(node) == "roll" for node in nodes)
    return bool(symbols) and not wraps and all(map(is_polynomial, symbols))


def is_double(node: Node) -> bool:
    tensors = (tensor for each in (node, *node.all_input_nodes) for tensor in tensors_of(each))
    return any(tensor.dtype.to_real() == torch.float64 for tensor in tensors)


def _is_float_argument(node: Any) -> bool:
    """Dynamo passes a float that changes as a tensor."""
    value = traced_value(node)
    is_scalar = (value.dtype, value.device.type, value.ndim) == (torch.float64, "cpu", 0)
    return bool(node.op == "placeholder" and is_scalar)


def is_torchs(node: Node) -> bool:
    if node.op != "call_function":
        return node.op == "call_method"
    is_pythons = node.target in (getattr, pow, complex) or node.target in vars(operator).values()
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


def is_served(made: list[torch.Tensor], operands: list[torch.Tensor]) -> bool:
    everything = [*made, *operands]
    if not made or len({tensor.device for tensor in everything}) > 1:
        return False
    if backends.refusal(device.of(made[0].device)) or any(tensor.requires_grad for tensor in made):
        return False
    return all(tensor.layout == torch.strided and _is_plain(tensor) for tensor in everything)


def _is_compiled(node: Node, stem: str, operands: list[torch.Tensor]) -> bool:
    """Whether it is fit to be recorded: no value steers it, and autograd need not know of it."""
    made = operands[:1] if stem == "setitem" else tensors_of(node)
    if not is_served(made, operands):
        return False
    if stem == "getitem" and _is_lookup(node.args[1]):
        return True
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


def _is_lookup(index: Any) -> bool:
    """One tensor of integers, among any slices."""
    others = [each for each in (index if type(index) is tuple else [index]) if not _is_basic(each)]
    value = traced_value(others[0]) if len(others) == 1 and isinstance(others[0], Node) else None
    is_tensor = isinstance(value, torch.Tensor) and value.ndim > 0
    return is_tensor and value.dtype in (torch.int32, torch.int64)  # type: ignore[union-attr]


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
