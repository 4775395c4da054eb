"""Traces a function with Dynamo's translator, below ``torch.compile``. Import it late: it is slow.

``torch.compile`` saves the process's random state and settings and puts them back, which undoes
what other threads did meanwhile. It also files traces where they outlive their model.
"""

from __future__ import annotations

import builtins
import contextlib
import functools
import itertools
import os
import threading
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import _guards
from torch._dynamo import (
    bytecode_analysis,
    bytecode_transformation,
    convert_frame,
    eval_frame,
    exc,
    guards,
    pgo,
    symbolic_convert,
    utils,
)
from torch._dynamo.variables.torch_function import torch_function_mode_stack_state_mgr

from portable_fusions.compat import fidelity, guarding, locks, namespaces

_MOST_RESTARTS = 100
_SETTINGS = {
    "force_parameter_static_shapes": False,  # an adapter's weights vary in size
    "force_nn_module_property_static_shapes": False,
    "record_runtime_overhead": False,
}
# Dynamo's own readers of a symbolic size switch its frame hook off and on again, slowly.
_READERS = {
    f"call_{name}": getattr(torch.Tensor, name) for name in ("size", "stride", "storage_offset")
}
_UTILS = types.SimpleNamespace(**vars(utils) | _READERS)
_serial = itertools.count()
# A child would inherit the lock inside a guard, or Dynamo's own, from a thread that it lacks.
_checking = locks.awaited_by_fork(threading.RLock())
compiling = locks.awaited_by_fork(convert_frame.compile_lock)


def stance() -> str:
    """As ``torch.compiler.set_stance`` names it. Switching Dynamo off is ``force_eager`` too."""
    is_off = torch._dynamo.config.disable or os.environ.get("TORCHDYNAMO_DISABLE") == "1"
    return "force_eager" if is_off else eval_frame._stance.stance


class Shapes:
    """The sizes that earlier traces have met. One that has changed becomes a symbol."""

    def __init__(self) -> None:
        self.state = pgo.CodeState()
        self.frame = next(_serial)


def _enter(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return function(*args, **kwargs)


class Translation:
    """Traces ``function(*args, **kwargs)`` in one graph, or raises. None of its code is run.

    ``run(function, args, kwargs)`` then calls what ``backend`` has made of the graph.
    ``settler`` is given the trace's globals. ``fits_the_rest`` then skips the guards that it takes,
    and ``other_tensors`` gives those that are still guarded, from a call's variables.
    """

    def __init__(
        self,
        backend: Callable[..., Any],
        shapes: Shapes,
        *call: Any,
        settler: Callable[[dict[str, Any]], guarding.Settler] | None = None,
    ) -> None:
        code = _enter.__code__
        scope: dict[str, Any] = {"__builtins__": vars(builtins), "__name__": __name__}
        variables = dict(zip(code.co_varnames, call, strict=True))
        context = _guards.CompileContext(
            _guards.CompileId(frame_id=shapes.frame, frame_compile_id=next(_serial))
        )
        with (
            compiling,
            _guards.compile_context(context),
            utils.chromium_event_timed("dynamo", reset_event_log_on_exit=True),
            utils.get_metrics_context(),
        ):
            known, key = pgo.get_code_state(), pgo.CodeId.make(code)
            known[key], outputs = shapes.state, list[Any]()
            try:
                with _thread_prepared(), torch._dynamo.config.patch(_SETTINGS):
                    bytecode = _translate(code, scope, variables, backend, outputs)
                manager = rest = _Guards(code, outputs[-1])
                if settler:
                    self.other_tensors = guarding.drop_settled(outputs[-1], settler(scope))
                    with torch._dynamo.config.patch(guarding.LOOK_AT_TENSORS):
                        rest = _Guards(code, outputs[-1])
            finally:
                _let_go(variables, outputs)
                del known[key]
                symbolic_convert.TensorifyState.clear()
        # The guards hold the scope where the collector cannot see it.
        graphs = [each for each in scope if each.startswith("__compiled_fn")]
        bare: Any = {name: eval_frame.innermost_fn(scope.pop(name)) for name in graphs}
        bare |= {name: _UTILS for name, value in scope.items() if value is utils}
        self.run = types.FunctionType(bytecode, scope | bare)
        self._departed = manager.departed
        self.fits = functools.partial(_fits, manager.kept(), self._departed)
        self.fits_the_rest = functools.partial(_fits, rest.kept(), self._departed)

    def is_dead(self) -> bool:
        """Whether an object that it knows by its address has been freed."""
        return bool(self._departed)


def _fits(
    kept: tuple[Any, ...], departed: list[Any], function: Any, args: Any, kwargs: dict[str, Any]
) -> bool:
    if eval_frame._stance.stance == "force_eager":
        return False
    namespaces.excuse(kwargs)  # whose version a guard reads
    with _checking:
        is_alike = kept[0]({"function": function, "args": args, "kwargs": kwargs})
    return is_alike and not departed


def _let_go(variables: dict[str, Any], outputs: list[Any]) -> None:
    """Dynamo's cycles would keep a call's tensors, and its callers', until the next collection."""
    variables.clear()
    for output in outputs:
        output.side_effects.keepalive.clear()
        fidelity.let_go(output)


@contextlib.contextmanager
def _thread_prepared() -> Iterator[None]:
    """Sets what Dynamo expects, and undoes what it changes. All of that is this thread's alone."""
    with (
        torch_function_mode_stack_state_mgr,
        torch._C._PreserveDispatchKeyGuard(),
        torch.set_grad_enabled(torch.is_grad_enabled()),
        utils.maybe_disable_inference_mode(),
        utils.maybe_disable_inference_mode_for_fake_prop(),
    ):
        yield


class _Guards(guards.CheckFunctionManager):
    """Dynamo's own would be kept alive by each object that it knows, and so by torch itself."""

    def __init__(self, code: types.CodeType, output: Any) -> None:
        self.departed: list[Any] = []
        self.identities: list[Any] = []
        output.skip_guards_check = True  # they may fail already, by another thread's doing
        super().__init__(code, output)

    def kept(self) -> tuple[Any, ...]:
        """The check, its owner, and weak references, which must live to call back."""
        return self.guard_manager.root.check, self.guard_manager, self.identities

    def id_ref(self, obj: object, obj_str: str) -> int:
        if type(obj).__weakrefoffset__:
            self.identities.append(weakref.ref(obj, self.departed.append))
        return id(obj)


def _translate(
    code: types.CodeType, scope: dict[str, Any], variables: Any, backend: Any, outputs: list[Any]
) -> types.CodeType:
    """The code that calls the graph. Dynamo's record of each attempt goes to ``outputs``."""
    log = symbolic_convert.SpeculationLog()

    def rewrite(instructions: list[Any], options: dict[str, Any]) -> None:
        log.restart()
        translator = symbolic_convert.InstructionTranslator(
            *(instructions, code, variables, scope, vars(builtins), ()),
            torch_function_mode_stack=list(torch_function_mode_stack_state_mgr.stack),
            code_options=options,  # type: ignore[arg-type]
            compiler_fn=backend,
            one_graph=True,
            export=False,
            export_constraints=None,
            frame_state={},
            speculation_log=log,
            exn_vt_stack=symbolic_convert.ExceptionStack(),
            distributed_state=None,
            package=None,
        )
        output = translator.output
        outputs.append(output)
        try:
            output.mark_bytecode_tracing_start()
            with _guards.tracing(output.tracing_context), translator.set_current_tx():
                translator.run()
        finally:
            output.call_cleanup_hooks()
        options.update(output.code_options)
        made = output.output_instructions
        bytecode_transformation.propagate_inst_exn_table_entries(made)
        instructions[:] = bytecode_analysis.remove_dead_code(made)

    for attempt in range(_MOST_RESTARTS):
        _guards.CompileContext.get().attempt = attempt
        try:
            made: Any = bytecode_transformation.transform_code_object(code, rewrite)
        except exc.UnspecializeRestartAnalysis:
            log.clear()
        except exc.RestartAnalysis:
            continue
        else:
            return made[0] if isinstance(made, tuple) else made  # type: ignore[no-any-return]
    raise RuntimeError("Dynamo keeps starting over")
