"""Holds Dynamo to what eager would do, in this library's traces alone. Import it late.

Importing it wraps a few of Dynamo's methods. They act only where the backend is marked
:func:`faithful`, and pass every other trace through.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import operator
import sys
import types
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar

import torch
from torch._dynamo import codegen, exc, output_graph, side_effects, source, symbolic_convert, utils
from torch._dynamo.variables import (
    base,
    builder,
    builtin,
    constant,
    ctx_manager,
    functions,
    lazy,
    misc,
    nn_module,
    tensor,
    user_defined,
)
from torch._dynamo.variables import torch as torch_variables

from portable_fusions.compat import aten, following, sets, traced_value
from portable_fusions.compat.frames import Cursor
from portable_fusions.compat.namespaces import TENSOR_FACTS, home_of, module_of

Backend = TypeVar("Backend", bound=Callable[..., Any])

_MARK = "_portable_fusions"
_CONTEXTS: dict[Any, str | None] = {
    ctx_manager.AutocastModeVariable: "autocast",
    ctx_manager.GradModeVariable: "grad",
    ctx_manager.SDPAKernelVariable: "attention",
    ctx_manager.NullContextVariable: None,
}
_DECOMPOSED_METHODS = "add_", "addcmul_", "addcdiv_"
_DECOMPOSED_FUNCTIONS = torch.addcdiv, torch._foreach_lerp_, torch._foreach_pow
_OVERRIDE_TESTS = (
    torch.overrides.has_torch_function,
    torch.overrides.has_torch_function_unary,
    torch.overrides.has_torch_function_variadic,
)
_SKIPS_DEFAULTS = "skip_guards_on_constant_func_defaults"
_NUMPY = "it computes with NumPy"
_SET_ORDER = "it depends on the order of a set that it has made"
_INLINED = functions.BaseUserFunctionVariable, nn_module.UnspecializedNNModuleVariable
_FAKE_ERRORS = exc.TorchRuntimeError, exc.ObservedException  # the second from torch 2.14
_EXISTING = base.ValueMutationExisting, base.AttributeMutationExisting
SWITCHES = (  # the calls that those contexts leave in a graph
    torch.amp.autocast_mode._enter_autocast,
    torch.amp.autocast_mode._exit_autocast,
    torch._C._set_grad_enabled,
    torch.nn.attention._backend_from_string,
    torch.nn.attention._sdpa_kernel,
)
USAGE_LOG = torch._C._log_api_usage_once  # which counts once in a process, and has by now


class Refusal(exc.Unsupported):
    """Code that a trace would get wrong. To Dynamo it is a graph break, so Python runs it."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason, findings().refusal = reason, self
        if tell := findings().on_break:
            tell(reason)


@dataclasses.dataclass
class Findings:
    """What a trace has met. ``contexts`` are the kinds of ``with`` block in it.

    It holds only while its ``tests`` do, and for calls whose variables take its ``branches``.
    """

    on_break: Callable[[str], None] | None
    cursor: Cursor | None
    contexts: set[str] = dataclasses.field(default_factory=set)
    tests: list[Callable[[], bool]] = dataclasses.field(default_factory=list)
    branches: list[tuple[Callable[[Any], bool], bool]] = dataclasses.field(default_factory=list)
    new_sets: sets.NewSets = dataclasses.field(default_factory=sets.NewSets)
    effect: str | None = None
    refusal: Refusal | None = None
    raised: list[Exception] = dataclasses.field(default_factory=list)  # by the traced code
    holders: list[Any] = dataclasses.field(default_factory=list)  # each of a value of the user's


def faithful(
    backend: Backend, on_break: Callable[[str], None] | None = None, cursor: Cursor | None = None
) -> Backend:
    """Mark a backend. ``on_break`` is told why, wherever its graph is broken.

    Without it, a call is traced whole and then checked. With no ``cursor`` either, an effect is
    only noted, so that the trace has guards, which tell the calls with that effect from the others.
    """
    setattr(backend, _MARK, (on_break, cursor))
    return backend


def findings() -> Any:
    """Those of the trace that this thread is making, or None if it is not this library's."""
    translator = getattr(symbolic_convert.tls, "current_tx", None)
    if translator is None:
        return None
    state = vars(translator.output)
    if _MARK not in state:
        backend = translator.output.compiler_fn
        while backend is not None and not hasattr(backend, _MARK):
            names = "_torchdynamo_orig_backend", "_torchdynamo_orig_callable", "compiler_fn"
            backend = next((getattr(backend, n) for n in names if hasattr(backend, n)), None)
        state[_MARK] = None if backend is None else Findings(*getattr(backend, _MARK))
    return state[_MARK]


def let_go(output: Any) -> None:
    """Of the values and the frames that a finished trace still holds."""
    if found := vars(output).pop(_MARK, None):
        for each in found.holders:
            each.value = None
            getattr(each, "_looked_up_attrs", {}).clear()  # as in torch 2.11
        for each in found.raised:
            each.__traceback__ = each.__context__ = each.__cause__ = None
        if found.refusal:
            found.refusal.__traceback__ = None


def _in_our_traces(owner: Any, name: str) -> Callable[[Callable[..., Any]], Any]:
    """The decorated function takes the method's place there, and is given the method first."""

    def install(ours: Callable[..., Any]) -> Any:
        stock = getattr(owner, name)

        @functools.wraps(stock)
        def method(*args: Any, **kwargs: Any) -> Any:
            return stock(*args, **kwargs) if findings() is None else ours(stock, *args, **kwargs)

        setattr(owner, name, method)
        return ours

    return install


@_in_our_traces(exc.ObservedException, "__init__")
def _raise(stock: Any, error: Exception, *args: Any, **kwargs: Any) -> None:
    findings().raised.append(error)
    stock(error, *args, **kwargs)


@_in_our_traces(lazy.LazyCache, "__init__")
@_in_our_traces(user_defined.UserDefinedObjectVariable, "__init__")
def _hold(stock: Any, holder: Any, *args: Any, **kwargs: Any) -> None:
    findings().holders.append(holder)
    stock(holder, *args, **kwargs)


@_in_our_traces(tensor.TensorVariable, "call_method")
def _call_method(stock: Any, variable: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
    if replaced := _replaced("call_method", name):  # some, such as `size`, leave no node
        raise Refusal(f"{replaced} has been replaced")
    is_decomposed = name in _DECOMPOSED_METHODS and {"alpha", "value"} & {*kwargs}
    if is_decomposed and type(variable) is tensor.TensorVariable:
        return _as_one_call(tx, name, [variable, *args], kwargs)
    if is_decomposed:
        raise Refusal(f"it calls {name} on a tensor subclass")
    return stock(variable, tx, name, args, kwargs)


@_in_our_traces(symbolic_convert.InstructionTranslatorBase, "step")
def _step(stock: Any, frame: Any) -> Any:
    found = findings()
    if found.cursor and not found.refusal and (reason := found.cursor.refusal(frame)):
        raise Refusal(reason)
    step = frame.instructions[frame.instruction_pointer or 0]
    if read := sets.read_by_step(step, frame.stack):
        frame.current_instruction = step
        _put_in_order(read)
    if found.cursor and found.cursor.condition_of:
        following.prepare(frame, found.cursor.condition_of, found.branches)
    goes_on = found.refusal or stock(frame)
    if found.refusal:  # Dynamo has caught it, and tried another way
        raise found.refusal
    if found.cursor:
        found.cursor.frame = frame if goes_on else getattr(frame, "parent", None)
    return goes_on


def _put_in_order(read: list[Any]) -> None:
    """Only a check can show that the order is eager's, and the compile backend makes none."""
    if read and (findings().on_break or not all(map(findings().new_sets.order, read))):
        raise Refusal(_SET_ORDER)


@_in_our_traces(symbolic_convert.InstructionTranslatorBase, "call_function")
def _call(stock: Any, frame: Any, callee: Any, args: Any, kwargs: Any) -> Any:
    if (read := sets.read_by_call(callee, args, kwargs)) and not isinstance(callee, _INLINED):
        _put_in_order(read)
    return stock(frame, callee, args, kwargs)


@_in_our_traces(codegen.PyCodegen, "__call__")
def _hand_on(stock: Any, generator: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
    if sets.is_new(value):  # it would be filled anew, for code that no check sees
        raise Refusal(_SET_ORDER)
    return stock(generator, value, *args, **kwargs)


@_in_our_traces(nn_module.UnspecializedNNModuleVariable, "call_function")
def _call_module(stock: Any, variable: Any, *call: Any) -> Any:
    if (cursor := findings().cursor) and (reason := cursor.objection(variable.value)):
        cursor.culprit = variable.value
        raise Refusal(reason)
    return stock(variable, *call)


@_in_our_traces(symbolic_convert.InliningInstructionTranslator, "get_globals_source_and_value")
def _global(stock: Any, frame: Any, name: str) -> Any:
    """Before torch 2.14, Dynamo reads globals from whichever module has their ``__name__``."""
    scope = frame.f_globals
    if getattr(sys.modules.get(scope.get("__name__")), "__dict__", None) is scope:
        return stock(frame, name)
    origin = source.GlobalSource(frame.output.install_global_by_id("___unnamed_scope", scope))
    return (
        scope,
        builder.VariableBuilder(frame, origin)(scope),
        source.DictGetItemSource(origin, name),
    )


@_in_our_traces(builder, "get_fake_value")
@_in_our_traces(tensor, "get_fake_value")
def _fake_run(stock: Any, *args: Any, **kwargs: Any) -> Any:
    node, target = args[0], args[0].target
    try:
        if _has_symbolic_index(node):
            node.target = aten.indexed if target is operator.getitem else _assign
        value = stock(*args, **kwargs)
    except _FAKE_ERRORS as error:  # eager raises its own, after what comes before it
        raise Refusal("an op fails on its arguments") from error
    finally:
        node.target = target
    if findings().cursor and args[1].output.shape_env.pending_fresh_unbacked_symbols:
        raise Refusal("a number or a shape depends on the data")
    return value


def _has_symbolic_index(node: Any) -> bool:
    index = node.args[1] if node.target in (operator.getitem, operator.setitem) else None
    values = map(traced_value, index if type(index) is tuple else ())
    kinds = {*map(type, values)} - {type(None)}
    return kinds == {torch.SymInt} and not any(isinstance(each, list) for each in index or ())


def _assign(whole: Any, index: Any, value: Any) -> None:
    aten.indexed(whole, index)[...] = value


@_in_our_traces(builtin.BuiltinVariable, "_call_min_max_binary")
def _min_or_max(stock: Any, variable: Any, tx: Any, *operands: Any) -> Any:
    if any(isinstance(each, tensor.TensorVariable) for each in operands):
        raise Refusal("it gives a tensor to Python's min or max")
    is_symbolic = any(isinstance(each, tensor.SymNodeVariable) for each in operands)
    if is_symbolic and len({each.python_type() for each in operands if each is not None}) > 1:
        raise Refusal("it gives an int and a float to Python's min or max, and one of them changes")
    return stock(variable, tx, *operands)


@_in_our_traces(misc.NumpyVariable, "call_function")
def _call_numpy(stock: Any, variable: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    """Dynamo would compute it with torch. Arithmetic on constants is done here, with NumPy."""
    numbers = [each.as_python_constant() for each in args if each.is_python_constant()]
    are_numbers = len(numbers) == len(args) and {*map(type, numbers)} <= {int, float}
    if type(variable.value).__name__ == "ufunc" and are_numbers and not kwargs:
        result = variable.value(*numbers)
        if isinstance(result, float):
            return constant.ConstantVariable.create(float(result))
    raise Refusal(_NUMPY)


@_in_our_traces(user_defined.UserDefinedClassVariable, "call_function")
def _construct(stock: Any, variable: Any, *call: Any) -> Any:
    if hasattr(variable.value, "__del__"):
        raise Refusal(f"it makes a {variable.value.__name__}, which has a __del__")
    return stock(variable, *call)


@_in_our_traces(torch_variables.TorchInGraphFunctionVariable, "call_function")
def _call_torch(stock: Any, variable: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    function, caller = variable.value, str(tx.f_globals.get("__name__")).partition(".")[0]
    name = getattr(function, "__name__", "")
    if torch_variables.tracing_state_functions().get(function) and caller != "portable_fusions":
        return constant.ConstantVariable.create(False)  # such as is_compiling()
    if following.is_question(function, findings().cursor):
        return following.answer_of(function, tx, findings().tests)
    if function in _DECOMPOSED_FUNCTIONS:
        return _as_one_call(tx, function, args, kwargs)
    if isinstance(function, types.FunctionType) and home_of(function) != "torch":
        # It is allowed in the graph, so Dynamo would run it one more time, on fake tensors.
        inlined = functions.UserFunctionVariable(function, source=variable.source)
        return inlined.call_function(tx, args, kwargs)
    if name.startswith(("set_", "use_")):
        raise Refusal(f"it changes a setting, with {name}")
    if function in _OVERRIDE_TESTS and not _dispatches(tx.f_code) and not findings().on_break:
        raise Refusal(f"{tx.f_code.co_name} takes another path while its calls are checked")
    return stock(variable, tx, args, kwargs)


@_in_our_traces(functions.SkipFunctionVariable, "call_function")
def _call_skipped(stock: Any, variable: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    if following.is_question(variable.value, findings().cursor):
        return following.answer_of(variable.value, tx, findings().tests)
    return stock(variable, tx, args, kwargs)


@_in_our_traces(functions.UserFunctionVariable, "call_function")
def _call_python(stock: Any, variable: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    function, variable.is_constant = variable.fn, False  # which Dynamo would call once, for good
    if module_of(function) == "torch.nn.functional" and _dispatches(function.__code__):
        return _as_one_call(tx, function, args, kwargs)  # as the check of a trace hears it
    return stock(variable, tx, args, kwargs)


@_in_our_traces(functions, "bind_args_cached")
def _bind(stock: Any, function: Any, *call: Any) -> Any:
    """In torch 2.11, Dynamo takes a default that is a list of constants for a new list."""
    is_mutable = any(isinstance(each, list | set) for each in function.__defaults__ or ())
    skips = is_mutable and hasattr(torch._dynamo.config, _SKIPS_DEFAULTS)
    with torch._dynamo.config.patch({_SKIPS_DEFAULTS: False} if skips else {}):
        return stock(function, *call)


def _dispatches(code: types.CodeType) -> bool:
    return "handle_torch_function" in code.co_names


def _as_one_call(tx: Any, function: Any, args: Any, kwargs: Any) -> Any:
    op = "call_method" if isinstance(function, str) else "call_function"
    proxy = tx.output.create_proxy(op, function, *utils.proxy_args_kwargs(args, kwargs))
    return builder.wrap_fx_proxy(tx, proxy)


@_in_our_traces(functions.WrapperUserFunctionVariable, "call_function")
def _call_wrapper(stock: Any, variable: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    wrapper = variable.wrapper_obj
    if hasattr(wrapper, "cache_info") and home_of(wrapper.__wrapped__) != "torch":
        if findings().cursor and _is_question(variable, args, kwargs):
            values = [each.as_python_constant() for each in args]
            named = {key: each.as_python_constant() for key, each in kwargs.items()}
            ask = functools.partial(wrapper, *values, **named)
            if type(answer := ask()) is bool:
                findings().tests.append(lambda: ask() is answer)
                return constant.ConstantVariable.create(answer)
        raise Refusal(f"a trace would bypass the cache of {wrapper.__name__}")
    if variable.attr_to_trace == "_torchdynamo_inline":
        raise Refusal("it calls a function that is compiled or scripted")
    return stock(variable, tx, args, kwargs)


def _is_question(cached: Any, args: Any, kwargs: Any) -> bool:
    """Such as whether a package is installed. It is asked for real, here and before each call."""
    is_predicate = cached.wrapper_obj.__wrapped__.__annotations__.get("return") in (bool, "bool")
    is_function = type(cached) is functions.WrapperUserFunctionVariable
    are_constant = all(each.is_python_constant() for each in (*args, *kwargs.values()))
    return is_predicate and is_function and are_constant


@_in_our_traces(user_defined.UserDefinedObjectVariable, "is_supported_random")
def _draw(stock: Any, variable: Any) -> bool:
    if stock(variable):  # Dynamo would draw an example
        raise Refusal("it draws from Python's random")
    return False


@_in_our_traces(user_defined.UserDefinedObjectVariable, "call_method")
def _read_context(stock: Any, variable: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
    """Libraries ask ``is_compiling()`` in order to avoid this, and are told no."""
    if type(variable.value) is ContextVar and name == "get" and variable.source and not args:
        with contextlib.suppress(LookupError):
            origin = source.CallFunctionNoArgsSource(source.AttrSource(variable.source, name))
            return builder.VariableBuilder(tx, origin)(variable.value.get())
    return stock(variable, tx, name, args, kwargs)


@_in_our_traces(side_effects.SideEffects, "check_allowed_side_effect")
def _change(stock: Any, effects: Any, variable: Any) -> Any:
    if isinstance(variable.mutation_type, _EXISTING):
        # Dynamo makes the change after the whole graph has run, and never if that fails.
        findings().effect = effect = "it changes a Python object"
        if findings().on_break or findings().cursor:
            raise Refusal(effect)
    return stock(effects, variable)


@_in_our_traces(ctx_manager.WithExitFunctionVariable, "__init__")
def _open(stock: Any, variable: Any, ctx: Any, *args: Any, **kwargs: Any) -> None:
    # This one leaves nothing in a graph, and only a check can show that to be harmless.
    is_checked = type(ctx) is ctx_manager.TorchFunctionDisableVariable and not findings().on_break
    if type(ctx) not in _CONTEXTS and not is_checked:
        raise Refusal("it has a `with` block that a trace would not leave on an error")
    findings().contexts |= {_CONTEXTS.get(type(ctx))} - {None}
    stock(variable, ctx, *args, **kwargs)


@_in_our_traces(output_graph.SubgraphTracer, "create_node")
def _add_node(stock: Any, tracer: Any, op: str, target: Any, *args: Any, **kwargs: Any) -> Any:
    if name := _replaced(op, target):
        raise Refusal(f"{name} has been replaced")
    if type(target).__name__.startswith("numpy_"):  # Dynamo's stand-in for a method of an array
        raise Refusal(_NUMPY)
    frame = tracer.output_graph.current_tx if op.startswith("call") else None
    while frame is not None:
        if _is_in_try(frame):
            if cursor := findings().cursor:
                cursor.frame = frame
            if frame.f_globals is vars(torch.nn.modules.module):
                raise Refusal("it calls a module that has a hook")
            raise Refusal(f"it has tensor ops inside a `try`, in {frame.f_code.co_filename}")
        frame = getattr(frame, "parent", None)
    return stock(tracer, op, target, *args, **kwargs)


def _replaced(op: str, target: Any) -> str | None:
    """A graph and a function mode find torch's functions by name, so a wrapper would run twice."""
    if op == "placeholder":  # nor would a graph ask a replacement for a tensor's facts
        own = vars(torch.Tensor)
        foreign = (x for x in TENSOR_FACTS if x in own and home_of(own[x]) != "torch")
        return next((f"Tensor.{each}" for each in foreign), None)
    if op == "call_method":
        owner, name = torch.Tensor, target
    elif op == "call_function" and home_of(target) == "torch":
        owner, name = sys.modules.get(module_of(target)), getattr(target, "__name__", "")  # type: ignore[assignment]
    else:
        return None
    found = getattr(owner, name, torch)
    return None if home_of(found) in ("torch", "builtins") else f"{owner.__name__}.{name}"


def _is_in_try(frame: Any) -> bool:
    entry = frame.current_instruction.exn_tab_entry
    while entry is not None:
        if entry.target.opname == "PUSH_EXC_INFO":
            following = frame.instructions[frame.indexof[entry.target] + 1]
            if following.opname != "WITH_EXCEPT_START":
                return True
        entry = entry.target.exn_tab_entry
    return any(each.inst.opname == "SETUP_FINALLY" for each in frame.block_stack)  # Python 3.10


def attention_backends() -> list[Any]:
    """Those that ``sdpa_kernel`` would go back to, in their order."""
    return torch.nn.attention._cur_sdpa_kernel_backends(with_priority=True)  # type: ignore[no-any-return]


def set_attention_backends(backends: list[Any]) -> None:
    torch.nn.attention._sdpa_kernel(backends, set_priority=True)
