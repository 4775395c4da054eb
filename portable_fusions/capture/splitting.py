"""Splits a function around the steps that must stay Python, so that the rest can be traced.

The statements between two steps become a *piece*: a function from the variables that it reads to
those that are read later. A step's calls go through ``enter``, so that they may be traced in turn.
"""

from __future__ import annotations

import ast
import copy
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

from portable_fusions.capture import sources
from portable_fusions.capture.sources import live_before, names_in
from portable_fusions.compat import namespaces
from portable_fusions.compat.frames import Place

_IN_ORDER = ast.BinOp, ast.UnaryOp, ast.Call, ast.keyword, ast.Tuple, ast.Attribute, ast.Subscript
_SIMPLE = ast.Assign, ast.AnnAssign, ast.Return, ast.Expr
_WORK = ast.Call, ast.BinOp, ast.AugAssign
_LOOPS = ast.For, ast.While
_serial = itertools.count()


class _Unset:
    """The value of a variable that has none, which could not otherwise be passed to a piece."""


def _unset(name: str) -> NoReturn:
    raise UnboundLocalError(
        f"cannot access local variable {name!r} where it is not associated with a value"
    )


def _keeps_errors(*contexts: Any) -> bool:
    """After an error that is suppressed, what a piece had assigned so far would be missed."""
    return all(namespaces.home_of(type(each)) == "torch" for each in contexts)


def split(
    function: Any, places: Sequence[Place], piece: Callable[[Any], Any], enter: Callable[[Any], Any]
) -> Callable[..., Any] | None:
    """The same function, in which ``piece(f)`` runs each piece ``f``. None if there is no way."""
    tree = sources.tree_of(function)
    if tree is None:
        return None
    splitter = _Splitter(function, tree)
    if not any([splitter.mark(place) for place in places]):  # noqa: C419
        return None
    helpers: dict[str, Any] = {"_pf_Unset": _Unset, "_pf_unset": _unset}
    pieces = splitter.outline()
    try:
        calls = {n: piece(sources.defined(x, function, **helpers)) for n, x in pieces.items()}
        helpers |= {"_pf_enter": enter, "_pf_keeps_errors": _keeps_errors, **calls}
        made = sources.defined(tree, function, **helpers)
    except (SyntaxError, ValueError):  # as when a pattern names a variable
        return None
    made.__defaults__, made.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
    return made  # type: ignore[no-any-return]


def whose(function: Any) -> tuple[Any, ...]:
    """What a split takes from a function, and so goes stale with."""
    return function.__code__, function.__defaults__, function.__kwdefaults__


def is_made_from(known: tuple[Any, ...], function: Any) -> bool:
    code, defaults, keywords = known
    is_same = code is function.__code__ and defaults is function.__defaults__
    return is_same and keywords is function.__kwdefaults__


def _code(text: str, at: ast.AST) -> Any:
    """Statements of our own, which are never a step."""
    statements = ast.parse(text).body
    for each in (node for statement in statements for node in ast.walk(statement)):
        if isinstance(each, ast.stmt | ast.expr | ast.arg):
            vars(ast.copy_location(each, at))["is_ours"] = True
    return statements


def _covers(node: Any, place: Place) -> bool:
    if not isinstance(node, ast.stmt | ast.expr | ast.keyword) or "is_ours" in vars(node):
        return False
    if place.column is None:  # before Python 3.11
        return isinstance(node, ast.stmt) and node.lineno <= place.line <= (node.end_lineno or 0)
    start, end = (node.lineno, node.col_offset), (node.end_lineno, node.end_col_offset)
    return start <= (place.line, place.column) and (place.end_line, place.end_column) <= end  # type: ignore[operator]


def _paths(node: ast.AST, place: Place) -> Iterator[list[Any]]:
    """From the node down to each one that covers the place."""
    for child in ast.iter_child_nodes(node):
        if _covers(child, place):
            yield [node, child]
        yield from ([node, *rest] for rest in _paths(child, place))


def _extent(path: list[Any]) -> tuple[int, ...]:
    node = path[-1]
    return node.end_lineno - node.lineno, node.end_col_offset - node.col_offset, -len(path)


def _bodies(node: ast.AST) -> list[list[ast.stmt]]:
    return [each for name in ("body", "orelse") if type(each := getattr(node, name, 0)) is list]


def _earlier(parent: ast.AST, child: ast.AST) -> list[ast.AST]:
    children = [*ast.iter_child_nodes(parent)]
    return children[: children.index(child)]


def _has_axes(subscript: ast.Subscript) -> bool:
    """Whether it is a tensor's, as ``x[:, i]`` is. A trace can leave such an index open."""
    parts = subscript.slice.elts if isinstance(subscript.slice, ast.Tuple) else []
    return any(isinstance(x, ast.Slice) or getattr(x, "value", 0) is ... for x in parts)


def _jumps(node: ast.AST) -> bool:
    """Whether it leaves or continues a loop around it."""
    inside = node.orelse if isinstance(node, _LOOPS) else ast.iter_child_nodes(node)
    return isinstance(node, ast.Break | ast.Continue) or any(map(_jumps, inside))


class _Rewriter(ast.NodeTransformer):
    def __init__(self, change: Callable[[Any], Any]) -> None:
        self._change = change

    def visit(self, node: ast.AST) -> Any:
        return self._change(self.generic_visit(node))


def _entered(node: Any) -> Any:
    if isinstance(node, ast.Call) and "is_ours" not in vars(node):
        entering = _code("_pf_enter()", node.func)[0].value
        entering.args, node.func = [node.func], entering
    return node


class _Splitter:
    def __init__(self, function: Any, tree: ast.FunctionDef) -> None:
        self._tree, code = tree, function.__code__
        self._steps: set[ast.AST] = set()
        self._pieces: dict[str, ast.FunctionDef] = {}
        self._is_decorator = hasattr(function, "__wrapped__")  # which only passes its call on
        self._parameters = {each.arg for each in ast.walk(tree.args) if isinstance(each, ast.arg)}
        # Statements that name the first, or assign the second, stay in this function.
        self._pinned = sources.bound_otherwise(tree.body)
        late = [each for statement in tree.body for each in sources.late_scopes(statement)]
        self._captured = names_in(late, ast.Load) & {*code.co_cellvars}
        self._kept = self._captured  # those that count as live everywhere
        self._locals = sources.locals_of(code) - self._pinned
        for node in ast.walk(tree):
            if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "super":
                node.args = (
                    node.args or _code(f"__class__, {code.co_varnames[0]}", node)[0].value.elts
                )

    def mark(self, place: Place) -> bool:
        """Make a step of what runs there, and say whether anything does."""
        path = min(_paths(self._tree, place), key=_extent, default=[])
        start = max((i for i, each in enumerate(path) if isinstance(each, ast.stmt)), default=0)
        if not start or not _covers(path[start], place):
            return False
        parent, statement, *inner = path[start - 1 :]
        body = next((each for each in _bodies(parent) if statement in each), None)
        before: list[ast.stmt] = []
        value = getattr(statement, "value", None)
        if body and isinstance(statement, _SIMPLE) and not self._stays(statement):
            is_in_order = inner[:1] == [value] and all(isinstance(x, _IN_ORDER) for x in inner)
            if is_in_order and isinstance(inner[-1], ast.Call):
                statement = self._isolate([statement, *inner], before) or statement
            elif isinstance(statement, ast.Assign) and inner and value not in inner:  # a store
                self._hoist(statement, value, before)
            position = body.index(path[start])
            temporaries = sorted(n for n in names_in(before, ast.Store) if n.startswith("_pf_"))
            reset = "".join(f"{each} = " for each in temporaries) + "_pf_Unset"
            is_over = not before or isinstance(path[start], ast.Return)
            after = [] if is_over else _code(reset, path[start])  # or they would stay in memory
            body[position : position + 1] = *before, path[start], *after
            self._steps.update(after if statement is path[start] else ())
        self._steps.add(statement)
        return True

    def _isolate(self, path: list[Any], before: list[ast.stmt]) -> ast.stmt | None:
        """Give a call its own statement, after those for all that Python evaluates before it."""
        call = path[-1]
        earlier = [
            (parent, each)
            for parent, child in itertools.pairwise(path[1:])
            for each in _earlier(parent, child)
        ]
        operands = [*ast.iter_child_nodes(call)]
        while operands[1:] and not any(isinstance(x, _WORK) for x in ast.walk(operands[-1])):
            operands.pop()
        earlier += [(call, each) for each in operands if operands[1:]]
        if any(isinstance(x, ast.Starred) or getattr(x, "arg", 0) is None for _, x in earlier):
            return None  # unpacking cannot be moved
        for parent, each in earlier:
            holder, operand = (each, each.value) if type(each) is ast.keyword else (parent, each)
            self._hoist(holder, operand, before)
        if len(path) == 2:
            return None
        self._hoist(path[-2], call, before)
        return before[-1]

    def _hoist(self, parent: ast.AST, node: Any, before: list[ast.stmt]) -> None:
        is_variable = isinstance(node, ast.Name) and node.id in self._locals
        if isinstance(node, ast.expr) and not (is_variable or isinstance(node, ast.Constant)):
            self._locals.add(name := f"_pf_value_{next(_serial)}")
            [assignment, use] = _code(f"{name} = 0; {name}", node)
            before.append(ast.copy_location(ast.Assign(assignment.targets, node), node))
            _Rewriter(lambda each: use.value if each is node else each).generic_visit(parent)

    def _stays(self, statement: ast.stmt) -> bool:
        """Whether it must remain in this function, beside being a step."""
        return bool(
            self._is_decorator
            or _jumps(statement)
            or sources.late_scopes(statement)
            or sources.bound_otherwise([statement])
            or names_in([statement], ast.Load, ast.Store) & self._pinned
            or names_in([statement], ast.Store) & self._captured
            or any(isinstance(each, ast.NamedExpr) for each in ast.walk(statement))
        )

    def outline(self) -> dict[str, ast.FunctionDef]:
        """Change the tree to call its pieces, and return those by their names."""
        tree, unset = self._tree, sorted(self._locals - self._parameters)
        self._check_reads(tree.body, self._parameters)
        tree.body = _code("".join(f"{name} = " for name in unset) + "_pf_Unset", tree.body[0]) + (
            self._outlined(tree.body, set(), set(), is_last=True)
        )
        return self._pieces

    def _check_reads(self, statements: list[ast.stmt], sure: set[str]) -> None:
        def checked(node: Any) -> Any:
            if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
                read = checked(ast.copy_location(ast.Name(node.target.id, ast.Load()), node))
                if not isinstance(read, ast.Name):
                    second = _code("(0, 0)[1]", node)[0].value
                    second.value.elts, node.value = [read, node.value], second
            is_read = isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)
            if is_read and node.id in self._locals - sure and "is_ours" not in vars(node):
                text = "{0} if {0} is not _pf_Unset else _pf_unset('{0}')".format(node.id)  # noqa: UP032
                return _code(text, node)[0].value
            return node

        for each in statements:
            if isinstance(each, ast.If):
                each.test = _Rewriter(checked).visit(each.test)
                for body in _bodies(each):
                    self._check_reads(body, sure)
            else:
                _Rewriter(checked).visit(each)
            sure = sure | sources.assigned_by([each])

    def _outlined(
        self, statements: list[ast.stmt], after: set[str], counters: set[str], *, is_last: bool
    ) -> list[ast.stmt]:
        """``counters`` are those of the loops around these. A trace would fix a list's index."""

        def is_python(statement: ast.stmt) -> bool:
            nodes = [*ast.walk(statement)]
            indexes = [x.slice for x in nodes if isinstance(x, ast.Subscript) and not _has_axes(x)]
            is_step = not self._steps.isdisjoint(nodes) or names_in(indexes, ast.Load) & counters
            return bool(is_step) or self._stays(statement)

        result: list[ast.stmt] = []
        for stays, group in reversed(
            [(k, [*g]) for k, g in itertools.groupby(statements, is_python)]
        ):
            for run in [[each] for each in reversed(group)] if stays else [group]:
                live = live_before(run, after)
                if stays:
                    run = self._python(run[0], after, counters, is_last=is_last)
                elif any(isinstance(node, _WORK) for each in run for node in _theirs(each)):
                    run = self._piece(run, after | self._kept, is_last=is_last)
                result[:0], after, is_last = run, live, False
        return result

    def _python(
        self, statement: Any, after: set[str], counters: set[str], *, is_last: bool
    ) -> list[ast.stmt]:
        if not isinstance(statement, (ast.If, ast.With, *_LOOPS)):
            is_scope = isinstance(statement, sources.SCOPES)
            return [statement if is_scope else _Rewriter(_entered).visit(statement)]
        kept = self._kept
        original = copy.deepcopy(statement) if isinstance(statement, ast.With) else None
        if isinstance(statement, _LOOPS):
            again = live_before(statement.body, set()) | live_before(statement.orelse, set())
            again |= names_in([getattr(statement, "test", ast.Pass())], ast.Load)
            self._kept, is_last = kept | after | again, False  # a jump may skip an assignment
            counters = counters | names_in([getattr(statement, "target", ast.Pass())], ast.Store)
        for body in _bodies(statement):
            body[:] = self._outlined(body, after, counters, is_last=is_last)
        self._kept = kept
        if isinstance(statement, ast.With) and original:
            names = [f"_pf_context_{next(_serial)}" for _ in statement.items]
            for name, item in zip(names, statement.items, strict=True):
                named = _code(f"({name} := 0)", statement)[0].value
                named.value, item.context_expr = item.context_expr, named
            [choice] = _code(f"if _pf_keeps_errors({', '.join(names)}): pass", statement)
            choice.orelse = _Rewriter(_entered).visit(original).body
            choice.body, statement.body = statement.body, [choice]
        return [statement]

    def _piece(
        self, statements: list[ast.stmt], after: set[str], *, is_last: bool
    ) -> list[ast.stmt]:
        first, name = statements[0], f"_pf_piece_{next(_serial)}"
        assigned = names_in(statements, ast.Store) & self._locals
        results = "".join(f"{each}, " for each in sorted(assigned & after))
        given = ", ".join(sorted(live_before(statements, assigned & after) & self._locals))
        returns = [x for each in statements for x in ast.walk(each) if isinstance(x, ast.Return)]
        if is_last or isinstance(statements[-1], ast.Return):
            ending, call = "", f"return {name}({given})"
        elif returns:
            for each in returns:
                pair = _code("True, None", each)[0].value
                pair.elts[1], each.value = each.value or pair.elts[1], pair
            ending = f"return False, ({results})"
            call = f"_pf_done, _pf_result = {name}({given})\nif _pf_done: return _pf_result\n"
            call += f"[{results}] = _pf_result; del _pf_result"
        else:
            ending, call = f"return ({results})", f"[{results}] = {name}({given})"
        [piece] = _code(f"def piece({given}): pass", first)
        piece.body = statements + _code(ending, statements[-1])
        self._pieces[name] = piece
        # The old values would otherwise stay in memory.
        return _code(call + "".join(f"\n{x} = _pf_Unset" for x in sorted(assigned - after)), first)  # type: ignore[no-any-return]


def _theirs(statement: ast.stmt) -> Iterator[ast.AST]:
    return (each for each in ast.walk(statement) if "is_ours" not in vars(each))
