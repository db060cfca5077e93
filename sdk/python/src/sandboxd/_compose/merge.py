"""Parses YAML into a compose document, and merges documents as the Compose specification says.

A document has only mappings, lists, texts and None.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import yaml

KeyPath = tuple[str, ...]

# A later file replaces these lists. It appends to all others.
REPLACED_LISTS = {"command", "entrypoint", "test"}
# Anchors that refer to each other let a small file expand until it fills the memory.
MAX_VALUES = 1_000_000


@dataclass(frozen=True)
class _Tagged:
    """A value with the tag `!override`, or None for the tag `!reset`. It discards what earlier files said."""

    value: object


class _TextLoader(yaml.SafeLoader):
    """Loads scalars as strings. By default PyYAML reads the user 1000:50 as 60050, and NO as False."""

    yaml_implicit_resolvers = {
        first: [resolver for resolver in resolvers if resolver[0].endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        """Refuses a repeated key, as Docker does. PyYAML would keep only the last value."""
        node, seen = super().compose_mapping_node(anchor), set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    raise ValueError(f"line {key.start_mark.line + 1} repeats the key `{key.value}`")
                seen.add(key.value)
        return node

    def construct_document(self, node: yaml.Node) -> Any:
        if _count_values(node, {}) > MAX_VALUES:
            raise ValueError(f"it has more than {MAX_VALUES:,} values once its anchors are expanded")
        return super().construct_document(node)


def _count_values(node: yaml.Node, counts: dict[yaml.Node, int]) -> int:
    if node not in counts:
        # This also ends the count at an anchor that contains itself, which `to_document` refuses.
        counts[node] = 1
        if isinstance(node, yaml.MappingNode):
            counts[node] += sum(_count_values(part, counts) for pair in node.value for part in pair)
        elif isinstance(node, yaml.SequenceNode):
            counts[node] += sum(_count_values(item, counts) for item in node.value)
    return counts[node]


def _construct_override(loader: _TextLoader, node: yaml.Node) -> _Tagged:
    if isinstance(node, yaml.MappingNode):
        return _Tagged(loader.construct_mapping(node, deep=True))
    if isinstance(node, yaml.SequenceNode):
        return _Tagged(loader.construct_sequence(node, deep=True))
    return _Tagged(node.value)


_TextLoader.add_constructor("!override", _construct_override)
_TextLoader.add_constructor("!reset", lambda loader, node: _Tagged(None))


# Each sample reads its compose file again, and parsing takes most of that time.
@lru_cache(maxsize=64)
def parse_yaml(content: bytes) -> Any:
    """Returns a value for `to_document`. Calls share that value, so nothing may change it."""
    try:
        return yaml.load(content, _TextLoader)
    except yaml.MarkedYAMLError as error:
        line = f" on line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ValueError(f"it is not valid YAML{line}: {error.problem}") from None
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    except yaml.YAMLError:
        raise ValueError("it is not UTF-8 text, or has a control character") from None


def to_document(node: object, discarded: list[KeyPath], path: KeyPath = ()) -> Any:
    """Returns a copy whose scalars are texts. Adds the keys that have a tag to `discarded`."""
    if len(path) > 64:
        raise ValueError("it is nested too deeply, or an anchor contains itself")
    match node:
        case _Tagged(value):
            discarded.append(path)
            return to_document(value, discarded, path)
        case Mapping():
            copy = {str(key): to_document(item, discarded, (*path, str(key))) for key, item in node.items()}
            resets = {str(key) for key, item in node.items() if item == _Tagged(None)}
            return {key: item for key, item in copy.items() if key not in resets}
        case list() | tuple():
            return [to_document(item, discarded, (*path, "")) for item in node]
        case bool():
            return str(node).lower()
    return None if node is None else str(node)


def merge(base: dict[str, Any], later: dict[str, Any], discarded: Iterable[KeyPath] = ()) -> dict[str, Any]:
    """Returns `later` merged over `base`, without the `discarded` keys of `base`. It changes neither."""
    for path in discarded:
        base = _without(base, path)
    merged = dict(base)
    for key, value in later.items():
        match base.get(key), value:
            case dict(earlier), dict() | None:
                merged[key] = merge(earlier, value or {})
            case list(earlier), list() if key not in REPLACED_LISTS:
                merged[key] = earlier + [item for item in value if item not in earlier or key == "env_file"]
            case _:
                merged[key] = value
    return merged


def _without(table: dict[str, Any], path: KeyPath) -> dict[str, Any]:
    if len(path) <= 1:
        return {key: value for key, value in table.items() if path and key != path[0]}
    inner = table.get(path[0])
    return table | {path[0]: _without(inner, path[1:])} if isinstance(inner, dict) else table
