"""YAML as people type it. PyYAML parses, and this says what its plain scalars mean to us."""

import ast
import contextlib
import re
from pathlib import Path
from typing import Any

import yaml

from trl_components.errors import InputError

MAX_BYTES, MAX_VALUES, MAX_DEPTH = 1_000_000, 20_000, 24
NOT_A_LITERAL = (ValueError, SyntaxError, TypeError, MemoryError, RecursionError)
"""What `ast.literal_eval` raises."""
_TUPLE, _NONE, _TAG = "!tuple", "!none", "tag:yaml.org,2002:"


class Typed:
    """A value whose text says more than it does, as with 1.10 or no. Its setting's type decides."""

    def __init__(self, value: object, text: str) -> None:
        self.value, self.text = value, text

    def __str__(self) -> str:
        return str(self.value)


def plain(value: Any, python: bool = True) -> Any:
    """`value` with each `Typed` as its value. Without `python`, tuples and None stay text."""
    if isinstance(value, Typed):
        return value.value if python or not isinstance(value.value, tuple | None) else value.text
    if isinstance(value, dict):
        return {plain(name): plain(inner, python) for name, inner in value.items()}
    return [plain(inner, python) for inner in value] if isinstance(value, list) else value


class _TooManyValues(Exception):
    pass


class _Loader(yaml.SafeLoader):
    _nodes = 0

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        """It stops at the limit, since reading a megabyte of values would take half a minute."""
        self._nodes += 1
        if self._nodes > MAX_VALUES:
            raise _TooManyValues
        node = super().compose_node(parent, index)
        in_brackets = isinstance(parent, yaml.CollectionNode) and parent.flow_style
        is_bare = in_brackets and isinstance(node, yaml.ScalarNode) and not node.style
        if is_bare and re.fullmatch(r"\([^)]*", node.value):
            problem = "a comma inside [] or {} splits this tuple. Write it as a list"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
        return node

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if key.tag == self.DEFAULT_SCALAR_TAG and key.value in seen:
                problem = f"found duplicate key {key.value}"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.add(str(key.value))
        return {_name(key): x for key, x in super().construct_mapping(node, deep).items()}


def _name(key: object) -> object:
    """A key such as `on` or `no` is a name."""
    if isinstance(key, Typed):
        return key.text if isinstance(key.value, bool | None) else key.value
    return key


def _scalar(loader: yaml.SafeLoader, node: yaml.ScalarNode) -> object:
    text, value = node.value, node.value
    if node.tag == _NONE:
        return Typed(None, text)
    with contextlib.suppress(*NOT_A_LITERAL, KeyError):
        if node.tag == _TUPLE:
            value = found if isinstance(found := ast.literal_eval(text), tuple) else text
        elif re.fullmatch(r"[-+]?0[\d_]+", text):
            value = int(text, 10)  # Not octal.
        elif node.tag != f"{_TAG}timestamp" and ":" not in text:  # Nor a date, nor base 60.
            value = yaml.SafeLoader.yaml_constructors[node.tag](loader, node)
    return (
        value
        if value is text or (str(value) == text and node.tag != _TUPLE)
        else Typed(value, text)
    )


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True


def _dump_tuple(dumper: yaml.SafeDumper, value: tuple) -> yaml.Node:
    return dumper.represent_scalar(_TUPLE, repr(value))


_Dumper.add_representer(tuple, _dump_tuple)
for _tag in (_TUPLE, _NONE, *(_TAG + kind for kind in ("int", "float", "bool", "timestamp"))):
    _Loader.add_constructor(_tag, _scalar)
for _side in (_Loader, _Dumper):  # So the dumper quotes text that the loader would not keep.
    _number = r"^[-+]?(\d[\d_]*\.?[\d_]*|\.\d+)[eE][-+]?\d+$"
    _side.add_implicit_resolver(f"{_TAG}float", re.compile(_number), list("-+0123456789."))
    _side.add_implicit_resolver(f"{_TAG}int", re.compile(r"^[-+]?0\d+$"), list("-+0"))
    _side.add_implicit_resolver(_TUPLE, re.compile(r"^\(.*\)$"), ["("])
    _side.add_implicit_resolver(_NONE, re.compile("^None$"), ["N"])


def dump_yaml(value: object) -> str:
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=10**6)


def parse_yaml(content: bytes | str, what: str) -> object:
    try:
        loader = _Loader(content)
        node = loader.get_single_node()
        _check_size(node, what)
        return node and loader.construct_document(node)
    except yaml.reader.ReaderError as error:
        raise InputError(f"{what} is not UTF-8 text. Save it as UTF-8.") from error
    except yaml.YAMLError as error:
        raise InputError(f"{what} is not valid YAML: {error}") from error
    except _TooManyValues:
        raise InputError(f"{what} holds more than {MAX_VALUES:,} values, with aliases.") from None
    except RecursionError:
        raise InputError(f"{what} is nested more than {MAX_DEPTH} deep.") from None


def _check_size(root: yaml.Node | None, what: str) -> None:
    """With aliases written out, as they will be."""
    waiting, count = [(root, 0)], 0
    while waiting:
        (node, depth), count = waiting.pop(), count + 1
        if depth > MAX_DEPTH:
            raise InputError(f"{what} is nested more than {MAX_DEPTH} deep, or holds itself.")
        if count > MAX_VALUES:
            raise _TooManyValues
        if isinstance(node, yaml.CollectionNode):
            is_mapping = isinstance(node, yaml.MappingNode)
            inner = [x for pair in node.value for x in pair] if is_mapping else node.value
            waiting += [(each, depth + 1) for each in inner]


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    if len(content) > MAX_BYTES:
        raise InputError(f"{path} is larger than {MAX_BYTES:,} bytes, the limit for settings.")
    found = parse_yaml(content, str(path))
    if not isinstance(found, dict | None):
        raise InputError(f"{path} must hold settings, as lines of the form `name: value`.")
    return found or {}
