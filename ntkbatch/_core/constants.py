"""What a function depends on besides its arguments, read without running it.

That is its code and whatever the code can reach: defaults, closed-over and global variables, what
`partial` binds, and the attributes of objects. A library's code stands for itself, by name, and its
globals are not followed.
"""

import argparse
import collections
import dis
import enum
import functools
import hashlib
import inspect
import numbers
import operator
import os
import sys
import types
import weakref
import zlib
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from ntkbatch._core import arrays
from ntkbatch._core.cache import ProgramCache
from ntkbatch._core.node import Node
from ntkbatch._core.types import AnyArray

_PLAIN = (type(None), numbers.Number, np.generic, str, bytes, enum.Enum)
_WRITTEN_OUT = (slice, range, os.PathLike, np.dtype, operator.itemgetter, operator.attrgetter)
_CONVERSIONS = ("__array__", "__jax_array__")
_NAMESPACES = (types.SimpleNamespace, argparse.Namespace)
# Libraries make these up anew in every process. A seed that matters changes every result.
_INCIDENTAL = ("name", "path", "seed")
_CODE = "<code in Python {}.{}.{}>".format(*sys.version_info)
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep

Author = Literal["user", "ntkbatch", "jax", "python", "library"]


def of(value: object, name: str = "", private: bool = False) -> dict[str, object]:
    """The constants of `value` by their paths, such as "kernel_fn.gamma", which start with `name`.

    Each is a number, a text, nested tuples of those, an array, or an object of this package. A
    container, function or object has an entry for its kind, and its parts have their own. So two
    descriptions of different functions differ in a path that both have. Unless `private` asks for
    the inner attributes of libraries' objects too, it is the same in every process.
    """
    walk = _Walk(private)
    walk.visit(name, value)
    while walk.waiting:
        walk.read(*walk.waiting.popleft())
    return walk.constants


def snapshot(value: object) -> tuple[tuple[str, Hashable], ...]:
    """Equal to an earlier one only if no constant of `value` has changed. It keeps none alive.

    NumPy arrays are read whole. A function that counts its calls changes by being called.
    """
    return tuple((path, _frozen(part)) for path, part in of(value, private=True).items())


class _Identity(weakref.ref[object]):
    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self() is other() is not None

    def __hash__(self) -> int:
        return 0


def _frozen(constant: object) -> Hashable:
    if isinstance(constant, (*_PLAIN, tuple)):
        return repr(constant)  # Tells 1 from 1.0, and takes NaN for NaN.
    if isinstance(constant, np.ndarray) and getattr(constant, "mode", None) != "r":
        content = np.ascontiguousarray(constant).reshape(-1).view(np.uint8)
        return constant.shape, constant.dtype, zlib.crc32(content.data)
    return _Identity(constant) if type(constant).__weakrefoffset__ else repr(constant)


class _Code(NamedTuple):
    digest: str
    globals: tuple[str, ...]
    imports: tuple[str, ...]
    names: frozenset[str]
    """All that it may look up as attributes."""


@functools.lru_cache(maxsize=1024)
def _read(code: types.CodeType) -> _Code:
    """The digest leaves out lines, comments, and how the compiler chose to reach a name."""
    words: list[object] = []
    globals_: set[str] = set()
    imports: set[str] = set()
    names = set(code.co_names)
    for step in dis.get_instructions(code):
        if isinstance(step.argval, types.CodeType):
            inner = _read(step.argval)
            words.append(inner.digest)
            globals_.update(inner.globals)
            imports.update(inner.imports)
            names.update(inner.names)
        elif step.opcode in dis.hasconst:
            unordered = isinstance(step.argval, frozenset)
            words.append(sorted(map(repr, step.argval)) if unordered else step.argval)
            if isinstance(step.argval, str):
                names.add(step.argval)  # For `getattr`.
        elif step.opcode in dis.hasname or step.opname == "LOAD_DEREF":
            words.append(step.argval)
        elif step.opcode in dis.hasjrel:
            words.append(step.opname)
        elif step.opname not in ("NOP", "PUSH_NULL", "EXTENDED_ARG", "COPY_FREE_VARS"):
            words.append((step.opname, step.arg))
        if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            globals_.add(step.argval)
        elif step.opname == "IMPORT_NAME":
            imports.add(step.argval)
    digest = hashlib.sha256(repr(words).encode()).hexdigest()[:16]
    return _Code(digest, tuple(sorted(globals_)), tuple(sorted(imports)), frozenset(names))


@functools.lru_cache(maxsize=1024)
def _author_of_file(file: str) -> Author:
    if file.startswith(_PACKAGE):
        return "ntkbatch"
    folders = file.split(os.sep)
    if "site-packages" in folders or "dist-packages" in folders:
        return "jax" if "jax" in folders or "jaxlib" in folders else "library"
    return "python" if file.startswith((_STANDARD_LIBRARY, "<frozen")) else "user"


def _author(value: object) -> Author:
    """Who wrote a function, a module, a class, or the class of any other object."""
    if isinstance(value, types.FunctionType):
        return _author_of_file(value.__code__.co_filename)
    if isinstance(value, types.ModuleType):
        if value.__name__ in sys.builtin_module_names:
            return "python"
        package = sys.modules.get(value.__name__.partition(".")[0])  # Parts in C++ have no file.
        return _author_of_file(
            vars(value).get("__file__") or getattr(package, "__file__", "") or ""
        )
    kind = value if isinstance(value, type) else type(value)
    name = str(kind.__module__)
    module = sys.modules.get(name) or sys.modules.get(name.partition(".")[0])
    executed = name == "builtins" and "__module__" in vars(kind)
    return "user" if module is None or executed else _author(module)


def _plain(value: object) -> object:
    """Nested lists of numbers and texts as tuples. Raises TypeError for anything else."""
    if isinstance(value, _PLAIN):
        return value
    if type(value) not in (list, tuple):
        raise TypeError
    return tuple(map(_plain, value))  # type: ignore[call-overload]


class _Inside(enum.Enum):
    """Within this package's objects only others' code is of interest: the rest is ours to name."""

    NOTHING = enum.auto()
    OBJECT = enum.auto()
    CHILD = enum.auto()


class _Walk:
    """Breadth first, so that each constant has its shortest path and no model is too deep."""

    def __init__(self, private: bool) -> None:
        self.private = private
        self.constants: dict[str, object] = {}
        self.seen: dict[Hashable, tuple[str, object]] = {}
        self.waiting: collections.deque[tuple[str, object, _Inside, frozenset[str]]]
        self.waiting = collections.deque()

    def visit(
        self,
        path: str,
        value: object,
        inside: _Inside = _Inside.NOTHING,
        names: frozenset[str] = frozenset(),
    ) -> None:
        """`names` are the attributes that may be asked of `value`, should it be a module."""
        self.waiting.append((path, value, inside, names))

    def read(self, path: str, value: Any, inside: _Inside, names: frozenset[str]) -> None:
        data = self.constants if inside is _Inside.NOTHING else {}
        try:
            data[path] = _plain(value)
            return
        except (TypeError, RecursionError):
            author = _author(value)
        if isinstance(value, _WRITTEN_OUT):
            data[path] = repr(value)
        elif isinstance(value, types.ModuleType):
            self._module(path, value, names)
        elif author != "user" and _is_exported(value):
            if author != "ntkbatch" or not value.__name__.startswith("_"):
                self.constants[path] = value.__name__
        elif (array := _array(value)) is not None:
            if array.dtype == object:
                self.visit(path, array.tolist(), inside)
            else:
                data[path] = array
        elif (key := (id(value), inside)) in self.seen:
            data[path] = f"the same as {self.seen[key][0]}"
        else:
            self.seen[key] = path, value  # Kept, so that no other object gets its id.
            self._parts(path, value, author, inside)

    def _parts(self, path: str, value: Any, author: Author, inside: _Inside) -> None:
        if isinstance(value, functools.partial):
            self.constants[path] = f"partial with {sorted(value.keywords)}"
            self._each(path, {"func": value.func, "args": value.args, **value.keywords})
        elif isinstance(value, types.MethodType | types.BuiltinMethodType):
            self.constants[path] = f"method {value.__name__.lstrip('_')}"
            self._each(path, {"self": value.__self__, "func": getattr(value, "__func__", None)})
        elif author != "user" and (inner := _wrapped(value)) is not None:
            self.visit(path, inner)
            if isinstance(value, jax.custom_jvp | jax.custom_vjp):
                self._each(path, {rule: vars(value).get(rule) for rule in ("jvp", "fwd", "bwd")})
        elif isinstance(value, types.FunctionType):
            self._function(path, value, author)
        elif author == "ntkbatch" and not isinstance(value, tuple):
            self._own(path, value, inside)
        elif (items := _items(value)) is not None:
            if inside is _Inside.NOTHING:
                self.constants[path] = ("container of", *items)
            for key, item in items.items():
                self.visit(f"{path}[{key}]", item, inside)
            if author == "user":
                self._each(path, self._attributes(value))
        elif inside is _Inside.NOTHING or author == "user" or callable(value):
            self.constants[path] = (value if isinstance(value, type) else type(value)).__name__
            if author in ("user", "library") or isinstance(value, _NAMESPACES):
                self._each(path, self._attributes(value))
            elif author == "jax" and not jax.tree_util.all_leaves([value]):
                self.visit(f"{path}.leaves", jax.tree.leaves(value))

    def _own(self, path: str, value: object, inside: _Inside) -> None:
        """An object of this package stands for its data, and a `Node` for its children too."""
        is_node = isinstance(value, Node)
        if inside is _Inside.NOTHING or (is_node and inside is _Inside.OBJECT):
            self.constants[path] = value
        for name, part in ({} if isinstance(value, ProgramCache) else _fields(value)).items():
            if not (is_node and name.startswith("_")):  # What it has cached.
                is_child = name in getattr(value, "_children", ())
                self.visit(f"{path}.{name}", part, _Inside.CHILD if is_child else _Inside.OBJECT)

    def _each(
        self, path: str, parts: Mapping[str, object], names: frozenset[str] = frozenset()
    ) -> None:
        for name, part in parts.items():
            self.visit(f"{path}.{name}", part, names=names)

    def _function(self, path: str, function: types.FunctionType, author: Author) -> None:
        variables = {}
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            try:
                variables[name] = cell.cell_contents
            except ValueError:  # Not assigned yet.
                continue
        if author != "user":
            self.constants[path] = author if author == "ntkbatch" else function.__name__
            self._each(path, variables)
            return
        code = _read(function.__code__)
        self.constants[path] = "function"
        self.constants[f"{path}.{_CODE}"] = code.digest
        positional = function.__code__.co_varnames[: function.__code__.co_argcount]
        variables |= zip(positional[::-1], (function.__defaults__ or ())[::-1], strict=False)
        variables |= function.__kwdefaults__ or {}
        variables |= {f"import {n}": sys.modules[n] for n in code.imports if n in sys.modules}
        variables |= {n: function.__globals__[n] for n in code.globals if n in function.__globals__}
        self._each(path, variables, names=code.names)
        self._each(f"{path}.__dict__", vars(function))

    def _module(self, path: str, module: types.ModuleType, names: frozenset[str]) -> None:
        """Of a library's module only numbers count: the rest is its state, such as `sys.argv`."""
        self.constants[path] = module.__name__
        if (key := (id(module), names)) not in self.seen:
            self.seen[key] = path, module
            parts = {name: vars(module)[name] for name in sorted(names & vars(module).keys())}
            if _author(module) != "user":
                parts = {name: part for name, part in parts.items() if type(part) in (int, float)}
            self._each(path, parts, names=names)

    def _attributes(self, value: object) -> dict[str, object]:
        """Those of an object or a class, with what it has from the user's own classes."""
        bases = (value if isinstance(value, type) else type(value)).__mro__[::-1]
        parts: dict[str, Any] = {}
        for base in (base for base in bases if _author(base) == "user"):
            for name, part in vars(base).items():
                is_storage = inspect.ismemberdescriptor(part) or name == "_abc_impl"
                if name == "__call__" or not (name.startswith("__") or is_storage):
                    # An overridden method is still reached by `super()`.
                    parts[f"super.{name}"] = parts.get(name) if callable(part) else None
                    parts[name] = part
        parts = {name: part for name, part in parts.items() if part is not None}
        if not isinstance(value, type):
            parts |= _fields(value)
        if self.private or all(_author(base) != "library" for base in bases):
            return parts
        methods = [inspect.unwrap(part) for part in parts.values() if inspect.isfunction(part)]
        own = [m.__code__ for m in methods if inspect.isfunction(m) and _author(m) == "user"]
        used = {"__call__"}.union(*(_read(code).names for code in own))
        return {
            name: part
            for name, part in parts.items()
            if name in used or not (name.startswith("_") or name in _INCIDENTAL)
        }


def _is_exported(value: object) -> bool:
    """Whether `value` is a class, or a function that its module offers by name."""
    if isinstance(value, type | np.ufunc):
        return True
    name, module = (getattr(value, key, None) for key in ("__name__", "__module__"))
    if not (isinstance(name, str) and isinstance(module, str) and module in sys.modules):
        return False
    source = sys.modules[module]
    return vars(source).get(name) is value and _author(source) != "user"


def _array(value: object) -> AnyArray | None:
    """Asks the class, since an object may answer to any name. A user's own is read by its parts."""
    if isinstance(value, jax.Array | np.ndarray):
        return value
    if _author(value) == "user" or not any(hasattr(type(value), name) for name in _CONVERSIONS):
        return None
    try:
        return arrays.as_array(value)
    except Exception:  # A symbolic tensor, or one that its library will not hand over.
        return None


def _wrapped(value: object) -> object:
    """The function inside `jit`, `vmap`, `batch`, a property and their kind, or None."""
    if isinstance(value, property):
        return value.fget
    if isinstance(value, functools.cached_property | functools.partialmethod):
        return value.func
    if inspect.getattr_static(value, "__wrapped__", None) is None:
        return None
    return value.__wrapped__  # type: ignore[attr-defined]


def _items(value: object) -> dict[str, object] | None:
    """The contents of a container by key, in an order that does not depend on the process."""
    pairs: Iterable[tuple[object, object]]
    if isinstance(value, Mapping) and value is not os.environ:
        pairs = value.items()
    elif isinstance(value, list | tuple | collections.deque):
        pairs = enumerate(value)
    elif isinstance(value, set | frozenset):
        pairs = ((item, None) for item in value)
    else:
        return None
    items = {}
    for index, (key, item) in enumerate(pairs):
        try:
            items[repr(_plain(key))] = item
        except TypeError:
            items[f"item {index}"] = key, item
    return items if isinstance(value, list | tuple) else dict(sorted(items.items()))


def _fields(value: object) -> dict[str, object]:
    slots = (
        name
        for base in type(value).__mro__
        if "__slots__" in vars(base)
        for name, part in vars(base).items()
        if inspect.ismemberdescriptor(part)
    )
    return {name: getattr(value, name, None) for name in slots} | getattr(value, "__dict__", {})
