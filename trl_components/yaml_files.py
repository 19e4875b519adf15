"""YAML as people type it. PyYAML parses, and this says what its plain scalars mean to us."""

import ast
import contextlib
import re
from pathlib import Path
from typing import Any

import yaml

from trl_components import numerals
from trl_components.errors import InputError

MAX_BYTES, MAX_VALUES, MAX_DEPTH = 1_000_000, 20_000, 24
NOT_A_LITERAL = (ValueError, SyntaxError, TypeError, MemoryError, RecursionError)
"""What `ast.literal_eval` raises."""
_TUPLE, _NONE, _GROUPED, _TAG = "!tuple", "!none", "!grouped", "tag:yaml.org,2002:"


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
    _nodes, what = 0, ""

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        """It stops at the limit, since reading a megabyte of values would take half a minute."""
        self._nodes += 1
        if self._nodes > MAX_VALUES:
            raise _TooManyValues
        if self.check_event(yaml.AliasEvent):  # Its node has been checked.
            return super().compose_node(parent, index)
        node = super().compose_node(parent, index)
        in_brackets = isinstance(parent, yaml.CollectionNode) and parent.flow_style
        is_bare = in_brackets and isinstance(node, yaml.ScalarNode) and not node.style
        if is_bare and re.fullmatch(r"\([^)]*", node.value):
            problem = "a comma inside [] or {} splits this tuple. Write it as a list"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
        if node.tag == _TUPLE or (isinstance(node, yaml.CollectionNode) and node.flow_style):
            text = node.value if node.tag == _TUPLE else _spelled(node)
            numerals.check_commas(text, f"{self.what}, at line {node.start_mark.line + 1},")
        return node

    def construct_list(self, node: yaml.SequenceNode) -> object:
        items = self.construct_sequence(node, deep=True)
        return with_text(items, _spelled(node)) if node.flow_style else items

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if key.tag != f"{_TAG}merge" and str(key.value) in seen:
                problem = f"found duplicate key {key.value}"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.add(str(key.value))
        return {_name(key): x for key, x in super().construct_mapping(node, deep).items()}


def with_text(items: list[object], text: str) -> object:
    """A list keeps its text where only its setting's type can say what a comma in it means."""
    is_doubtful = all(type(x) is int for x in items) and numerals.NARROW.search(text)
    return Typed(items, text) if is_doubtful else items


def _spelled(node: yaml.Node) -> str:
    """What stands between a pair of brackets, with a letter for anything but plain scalars."""

    def word(part: yaml.Node) -> str:
        return part.value if isinstance(part, yaml.ScalarNode) and not part.style else "x"

    pieces, end = [], None
    for entry in node.value:
        parts = [x for x in (entry if isinstance(entry, tuple) else [entry]) if word(x)]
        if parts and end is not None:
            start = parts[0].start_mark
            is_tight = start.index == end.index + 1
            pieces.append(",\n" if start.line != end.line else "," if is_tight else ", ")
        pieces.append(": ".join(map(word, parts)))
        end = parts[-1].end_mark if parts else end
    return "".join(pieces)


def _name(key: object) -> object:
    """A key such as `on` or `no` is a name."""
    if isinstance(key, Typed):
        return key.text if isinstance(key.value, bool | None) else key.value
    return key


def _scalar(loader: yaml.SafeLoader, node: yaml.ScalarNode) -> object:
    text, value = node.value, node.value
    if node.tag in (_NONE, _GROUPED):
        return Typed(None if node.tag == _NONE else text, text)
    with contextlib.suppress(*NOT_A_LITERAL, KeyError):
        if node.tag == _TUPLE:
            value = found if isinstance(found := ast.literal_eval(text), tuple) else text
        elif re.fullmatch(r"[-+]?0[\d_]+", text):
            value = int(text, 10)  # Not octal.
        elif node.tag != f"{_TAG}timestamp" and ":" not in text:  # Nor a date, nor base 60.
            value = yaml.SafeLoader.yaml_constructors[node.tag](loader, node)
    says_all = str(value) == text and node.tag != _TUPLE and not numerals.DOTTED.fullmatch(text)
    return value if value is text or says_all else Typed(value, text)


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True


def _dump_tuple(dumper: yaml.SafeDumper, value: tuple) -> yaml.Node:
    return dumper.represent_scalar(_TUPLE, repr(value))


_Dumper.add_representer(tuple, _dump_tuple)
_Loader.add_constructor(f"{_TAG}seq", _Loader.construct_list)
for _tag in (
    _TUPLE,
    _NONE,
    _GROUPED,
    *(_TAG + kind for kind in ("int", "float", "bool", "timestamp")),
):
    _Loader.add_constructor(_tag, _scalar)
for _side in (_Loader, _Dumper):  # So the dumper quotes text that the loader would not keep.
    _number = r"^[-+]?((\d[\d_]*\.?[\d_]*|\.\d+)[eE][-+]?\d+|\.\d+)$"
    _side.add_implicit_resolver(f"{_TAG}float", re.compile(_number), list("-+0123456789."))
    _side.add_implicit_resolver(f"{_TAG}int", re.compile(r"^[-+]?0\d+$"), list("-+0"))
    _side.add_implicit_resolver(_TUPLE, re.compile(r"^\(.*\)$"), ["("])
    _side.add_implicit_resolver(_GROUPED, numerals.GROUPED, list("-+0123456789"))
    _side.add_implicit_resolver(_NONE, re.compile("^None$"), ["N"])


def dump_yaml(value: object) -> str:
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=10**6)


def parse_yaml(content: bytes | str, what: str) -> object:
    try:
        loader = _Loader(content)
        loader.what = what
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
