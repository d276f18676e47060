"""Reads an environment's code to find what its mask is computed from. None of it is run."""

import ast
import dis
import inspect
import re
import textwrap
from collections.abc import Iterable, Iterator
from tokenize import TokenError
from types import CodeType, FunctionType
from typing import Any

_ABOUT_MASKS = re.compile("mask|legal|valid(?!at)|avail|allowed", re.I)
_NOT_FOLLOWED = ("step", "reset", "observe", "last", "__init__")
"""A wrapper that calls these passes on a mask which is found in the layer that makes it."""


class MaskCode:
    """The names that a mask's code reads, in the classes of an environment and its wrappers.

    That code is what is stored under the mask's key, or in a local variable named like a mask, and
    the methods that it calls. It ends at attributes, which are the environment's state.
    """

    def __init__(self, classes: tuple[type, ...], key: Any) -> None:
        self.owners = list(dict.fromkeys(x for cls in classes for x in cls.__mro__[:-1]))
        """The classes with their bases."""
        self.names: set[str] = set()
        self.global_readers: dict[str, FunctionType] = {}
        """Those of the names that are global, each with a function that reads it."""
        self._methods: dict[str, list[FunctionType]] = {}
        for owner in self.owners:
            for name in vars(owner):
                attribute = getattr(owner, name, None)
                function = attribute.fget if isinstance(attribute, property) else attribute
                if inspect.isfunction(function) and inspect.isfunction(inspect.unwrap(function)):
                    self._methods.setdefault(name, []).append(inspect.unwrap(function))

        for name, functions in self._methods.items():
            for function in functions:
                code = function.__code__
                may_make_mask = key in _names_in(code) or about_masks(code.co_varnames)
                if may_make_mask and name != "__init__":
                    self._follow(function, _names_behind_mask(function, key))
        if not self.names:
            for name in about_masks(self._methods):
                self._follow(self._methods[name][0], {name})
        self.is_found = bool(self.names)

    def _follow(self, function: FunctionType, names: set[str]) -> None:
        """Add names that a function reads, and all that the methods and functions among them do."""
        for name in names & _globals_in(function.__code__):
            self.global_readers[name] = function
        new_names = names - self.names - set(_NOT_FOLLOWED)
        self.names |= new_names
        for name in new_names:
            for called in (*self._methods.get(name, ()), function.__globals__.get(name)):
                if inspect.isfunction(called):
                    self._follow(called, _names_in(called.__code__))


def about_masks(names: Iterable[str]) -> set[str]:
    """Return those of the names that suggest a mask."""
    return set(filter(_ABOUT_MASKS.search, names))


def _names_in(code: CodeType) -> set[str]:
    """Return the attributes, global variables and strings that a function mentions."""
    names = set(code.co_names)
    constants = list(code.co_consts)
    for constant in constants:
        if isinstance(constant, str):
            names.add(constant)
        elif isinstance(constant, tuple):
            constants += constant
        elif isinstance(constant, CodeType):
            names |= _names_in(constant)
    return names


def _globals_in(code: CodeType) -> set[str]:
    names = {x.argval for x in dis.get_instructions(code) if x.opname == "LOAD_GLOBAL"}
    return names.union(*(_globals_in(x) for x in code.co_consts if isinstance(x, CodeType)))


def _names_behind_mask(function: FunctionType, key: Any) -> set[str]:
    """Return the part of `_names_in` that a mask which this function makes depends on."""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    except (OSError, SyntaxError, TokenError):  # Without its source, all of it counts.
        return _names_in(function.__code__)
    local_names = {*function.__code__.co_varnames, *function.__code__.co_cellvars}
    pending: list[ast.AST] = [ast.Name(name) for name in about_masks(local_names)]
    pending += _values_under(key, tree)
    names = set()
    followed = {"self"}
    while pending:
        for node in ast.walk(pending.pop()):
            match node:
                case ast.Attribute(attr=name) | ast.Constant(value=str(name)):
                    names.add(name)
                case ast.Name(id=name) if name not in local_names:
                    names.add(name)
                case ast.Name(id=name) if name not in followed:
                    followed.add(name)
                    pending += _kept_as(name, tree) or _code_that_sets(name, tree)
    return names


def _values_under(key: Any, tree: ast.AST) -> Iterator[ast.AST]:
    """Yield each `value` of `{key: value}`, `dict(key=value)` and `info[key] = value`."""
    for node in ast.walk(tree):
        match node:
            case ast.Dict(keys=keys, values=values):
                for name, value in zip(keys, values, strict=True):
                    if isinstance(name, ast.Constant) and name.value == key:
                        yield value
            case ast.keyword(arg=str(name)) if name == key:
                yield node.value
            case ast.Assign(targets=[ast.Subscript(slice=ast.Constant(name))]) if name == key:
                yield node.value


def _kept_as(variable: str, tree: ast.AST) -> list[ast.AST]:
    """Return the attributes that a local variable is stored in."""
    attributes: list[ast.AST] = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Assign):
            sides = {ast.unparse(side) for side in (*node.targets, node.value)}
            if sides & {variable, f"{variable}.copy()"}:
                attributes += [x for x in node.targets if isinstance(x, ast.Attribute)]
    return attributes


def _code_that_sets(variable: str, node: ast.AST) -> list[ast.AST]:
    """Return the statements that set or change a local variable, and the conditions around them."""
    match node:
        case ast.Assign(targets=targets):
            is_set = any(_mentions(x, variable) for x in targets)
            return [node.value, *targets] if is_set else []
        case ast.AugAssign(target=target) | ast.AnnAssign(target=target):
            return [node] if _mentions(target, variable) else []
        case ast.Expr(value=ast.Call(func=ast.Attribute(value=receiver))):
            return [node] if _mentions(receiver, variable) else []

    found = [x for child in ast.iter_child_nodes(node) for x in _code_that_sets(variable, child)]
    if isinstance(node, ast.If | ast.While) and found:
        found.append(node.test)
    if isinstance(node, ast.For) and (found or _mentions(node.target, variable)):
        found.append(node.iter)
    return found


def _mentions(target: ast.AST, variable: str) -> bool:
    """Whether the target is the variable, an item of it, or a tuple with one of those."""
    match target:
        case ast.Subscript(value=holder) | ast.Starred(value=holder):
            return _mentions(holder, variable)
        case ast.Tuple(elts=items):
            return any(_mentions(item, variable) for item in items)
    return isinstance(target, ast.Name) and target.id == variable
