"""A function's syntax tree, what its variables do there, and functions made from a changed tree."""

from __future__ import annotations
import __future__

import ast
import copy
import functools
import inspect
import linecache
import types
from collections.abc import Iterator, Sequence
from typing import Any

from portable_fusions.capture import bytecode

SCOPES = ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda, ast.GeneratorExp
_TREE = "_portable_fusions_tree"  # of a function that was made here
_SEES_ITS_FRAME = {"locals", "vars", "dir", "eval", "exec", "_getframe", "currentframe"}
_RESUMES = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_FUTURE = __future__.annotations.compiler_flag
_CONSUMERS = "tuple", "list", "sum", "any", "all", "min", "max"


def tree_of(function: Any) -> ast.FunctionDef | None:
    """A copy to change. None if the source is missing or stale, or cannot be rearranged."""
    if type(function) is not types.FunctionType or function.__code__.co_flags & _RESUMES:
        return None
    code = function.__code__
    tree: Any = vars(function).get(_TREE)
    if tree is None:
        text = "".join(linecache.getlines(code.co_filename, function.__globals__))
        tree = _definitions(text, code.co_flags & _FUTURE).get(code)
    for node in ast.walk(tree) if tree else ():
        name = getattr(node, "id", None) or getattr(node, "attr", "")
        is_mangled = name.startswith("__") and not name.endswith("__")
        if is_mangled or name in _SEES_ITS_FRAME or isinstance(node, ast.Global | ast.Nonlocal):
            return None
    return copy.deepcopy(tree)  # type: ignore[no-any-return]


@functools.lru_cache(maxsize=8)
def _definitions(text: str, flags: int) -> dict[types.CodeType, ast.FunctionDef]:
    """By the code that each compiles to, which equals a function's own unless its file changed."""
    try:
        module = ast.parse(text)
        compiled = compile(module, "", "exec", flags, dont_inherit=True)
    except (SyntaxError, ValueError):
        return {}
    trees = {
        (each.name, min([each.lineno, *(n.lineno for n in each.decorator_list)])): each
        for each in ast.walk(module)
        if isinstance(each, ast.FunctionDef)
    }
    found = ((code, trees.get((code.co_name, code.co_firstlineno))) for code in _inner(compiled))
    return {code: tree for code, tree in found if tree}


def _inner(code: types.CodeType) -> Iterator[types.CodeType]:
    for each in code.co_consts:
        if isinstance(each, types.CodeType):
            yield each
            yield from _inner(each)


def defined(tree: ast.FunctionDef, like: types.FunctionType, **helpers: Any) -> Any:
    """The tree as a function, with another's globals and closure. It can name the ``helpers``."""
    code = like.__code__
    cells = dict(zip(code.co_freevars, like.__closure__ or (), strict=True))
    cells.update((name, types.CellType(each)) for name, each in helpers.items())
    for each in ast.walk(tree.args):
        if isinstance(each, ast.arg):
            each.annotation = None
    tree.name, tree.decorator_list, tree.returns = "_pf_function", [], None
    tree.args.defaults, tree.args.kw_defaults = [], [None] * len(tree.args.kwonlyargs)
    module: Any = ast.parse(f"def scope({', '.join(cells)}): pass")
    module.body[0].body = [ast.fix_missing_locations(tree)]
    compiled = compile(module, code.co_filename, "exec", code.co_flags & _FUTURE, dont_inherit=True)
    _, inner, *_ = _inner(compiled)
    closure = tuple(cells[name] for name in inner.co_freevars)
    made = types.FunctionType(
        inner.replace(co_name=code.co_name), like.__globals__, closure=closure
    )
    vars(made)[_TREE] = tree
    return made


def locals_of(code: types.CodeType) -> set[str]:
    """From Python 3.12 on, ``co_varnames`` also has the variables of comprehensions."""
    return {*code.co_varnames, *code.co_cellvars} - {
        *bytecode.global_names(code),
        *code.co_freevars,
    }


def names_in(nodes: Sequence[ast.AST], *uses: type) -> set[str]:
    """The variables that these may load, store or delete, as ``uses`` says."""
    found = set()
    for node in (each for root in nodes for each in ast.walk(root)):
        if isinstance(node, ast.Name) and isinstance(node.ctx, uses):
            found.add(node.id)
        elif isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
            found.update([node.target.id] * (ast.Load in uses))
    return found


def assigned_by(statements: Sequence[ast.stmt]) -> set[str]:
    """The variables that are sure to be set once these have run."""
    found: set[str] = set()
    for each in statements:
        if isinstance(each, ast.If):
            found |= assigned_by(each.body) & assigned_by(each.orelse)
        elif isinstance(each, ast.Assign | ast.AnnAssign) and each.value:
            targets = each.targets if isinstance(each, ast.Assign) else [each.target]
            found |= names_in(targets, ast.Store)
    return found


def live_before(statements: Sequence[ast.stmt], after: set[str]) -> set[str]:
    """The variables whose values may still be read."""
    for each in reversed(statements):
        if isinstance(each, ast.If):
            branches = live_before(each.body, after) | live_before(each.orelse, after)
            after = branches | names_in([each.test], ast.Load)
        elif isinstance(each, ast.Return | ast.Raise):
            after = names_in([each], ast.Load)
        else:
            after = (after - assigned_by([each])) | names_in([each], ast.Load)
    return after


def late_scopes(root: ast.AST) -> list[ast.AST]:
    """The functions, classes and generators in it, which may read a variable at any later time."""
    consumed: set[int] = set()
    for node in ast.walk(root):
        if isinstance(node, ast.Call) and getattr(node.func, "id", "") in _CONSUMERS:
            consumed.update(map(id, node.args[:1]))
        elif isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Tuple):
            consumed.update([id(node.value)] * (len(node.targets) == 1))
    scopes = [each for each in ast.walk(root) if isinstance(each, SCOPES)]
    return [x for x in scopes if not (isinstance(x, ast.GeneratorExp) and id(x) in consumed)]


def bound_otherwise(statements: Sequence[ast.stmt]) -> set[str]:
    """The variables that are deleted, or set by anything but an assignment, a loop or a `with`."""
    found = names_in(statements, ast.Del)
    for node in (each for root in statements for each in ast.walk(root)):
        if isinstance(node, ast.alias):
            found.add(node.asname or node.name.partition(".")[0])
        elif isinstance(name := getattr(node, "name", getattr(node, "rest", None)), str):
            found.add(name)
    return found
