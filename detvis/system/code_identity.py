"""Whether users' code has changed: comments, layout and the Python version do not count."""

import ast
import hashlib
import inspect
import sys
import textwrap
from collections.abc import Iterator, Mapping
from enum import Enum
from functools import partial
from types import CodeType
from typing import Any

# Limits the description of an object that holds a model or a list of images.
_MAX_DEPTH, _MAX_CHILDREN = 12, 64


def hash_source(definition: Any) -> str | None:
    """Hash the syntax tree of a function or a class. None if its source is unavailable."""
    try:
        source = textwrap.dedent(inspect.getsource(definition))
        tree = ast.parse(f"({source})" if definition.__name__ == "<lambda>" else source)
    except (OSError, TypeError, SyntaxError):
        return None
    return hashlib.sha256(" ".join(_list_tokens(tree)).encode()).hexdigest()[:16]


def _list_tokens(node: Any) -> Iterator[str]:
    if isinstance(node, list):
        for child in node:
            yield from _list_tokens(child)
    elif not isinstance(node, ast.AST):
        yield from [] if node is None else [repr(node)]
    elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):  # A docstring.
        yield f"{type(node).__name__}("
        yield from _list_tokens([value for _, value in ast.iter_fields(node)])
        yield ")"


def describe_object(path: str, value: Any, parents: tuple[int, ...] = ()) -> dict[str, Any]:
    """Flatten `value` into JSON values by attribute path, with a hash for each user definition.

    Callers compare the paths that two descriptions share, as a library upgrade may add attributes.
    """
    if value is None or isinstance(value, bool | int | str):
        return {path: value if not isinstance(value, Enum) else str(value.value)}
    if isinstance(value, float | Enum):
        return {path: repr(getattr(value, "value", value))}
    if hasattr(value, "tolist") and not isinstance(value, type):
        return {path: hashlib.sha256(repr(value.tolist()).encode()).hexdigest()[:16]}
    label, children = _inspect_object(value)
    description: dict[str, Any] = {path: label}
    if id(value) not in parents and len(parents) < _MAX_DEPTH:
        for name, child in list(children.items())[:_MAX_CHILDREN]:
            description |= describe_object(f"{path}.{name}", child, (*parents, id(value)))
    return description


def _inspect_object(value: Any) -> tuple[str, Mapping[Any, Any]]:
    """Return a label for `value`, and the values that its behavior depends on."""
    if isinstance(value, list | tuple | Mapping):
        items = value if isinstance(value, Mapping) else dict(enumerate(value))
        return f"{len(items)} items", items
    if isinstance(value, partial):
        return "partial", {"func": value.func, "args": value.args, "keywords": value.keywords}
    if inspect.ismodule(value):
        return value.__name__, {}
    if inspect.ismethod(value):
        return value.__name__, {"self": value.__self__}
    definition = value if inspect.isroutine(value) or inspect.isclass(value) else type(value)
    label, is_user_code = str(getattr(definition, "__name__", "")), _is_user_code(definition)
    label += f" (code {hash_source(definition)})" if is_user_code else ""
    if definition is not value:
        attributes = getattr(value, "__dict__", {})
        public = {k: v for k, v in attributes.items() if is_user_code or not k.startswith("_")}
        return label, public | attributes.get("_modules", {})
    if is_user_code and inspect.isfunction(value):
        names = sorted({*_list_names(value.__code__)} & value.__globals__.keys())
        variables = {name: value.__globals__[name] for name in names}
        return label, variables | dict(inspect.getclosurevars(value).nonlocals)
    return label, {}


def _list_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        yield from _list_names(constant) if isinstance(constant, CodeType) else ()


def _is_user_code(definition: Any) -> bool:
    module = getattr(definition, "__module__", None) or "builtins"
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    return module.partition(".")[0] not in sys.stdlib_module_names and "-packages/" not in file
