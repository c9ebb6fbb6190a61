"""Picks the definitions that a model needs out of the kernels' C files.

A model's source holds only what it calls, so it is short, and no compiler warns of unused
functions. The files are plain C, which tree-sitter parses. What only some compilers can say is in
macros named `SMIDGEN_*`, which `<name>.c` defines for its dialect.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import tree_sitter_c
from tree_sitter import Language, Node, Parser

from smidgen.cortex_m.kernels.kernel import CFunction

_ALREADY_INCLUDED = {"<stddef.h>", "<stdint.h>", "<string.h>"}
_CONDITIONALS = {"preproc_if", "preproc_ifdef", "preproc_elif", "preproc_else"}


@dataclass(frozen=True, eq=False)
class Definition:
    """One top-level piece of a C file.

    Attributes:
        comment: The lines of comments right above it.
        names: What it defines. A piece that defines nothing comes with all of its file.
        tokens: Its words and signs, without comments.
        function: Its name, if it is a function.
    """

    source: Path
    comment: str
    code: str
    names: frozenset[str]
    tokens: tuple[str, ...]
    function: str | None


def definitions_for(functions: Iterable[CFunction]) -> list[Definition]:
    """All that the functions need, once, with each definition before its uses."""
    return list(dict.fromkeys(each for function in functions for each in needed_by(function)))


@cache
def needed_by(function: CFunction) -> tuple[Definition, ...]:
    """The function and what it uses, in the order of their files."""
    wanted, files, needed = {function.name}, {function.source}, []
    for definition in reversed(_read(function.source)):
        if definition.names & wanted or (not definition.names and definition.source in files):
            needed.append(definition)
            wanted.update(definition.tokens)
            files.add(definition.source)
    if not any(function.name in definition.names for definition in needed):
        raise LookupError(f"{function.source} has no static function {function.name}")
    return tuple(reversed(needed))


@cache
def _read(source: Path) -> tuple[Definition, ...]:
    """A file's definitions, after those of the files beside it that it includes."""
    lines, found = source.read_text(encoding="utf-8").split("\n"), list[Definition]()
    # The parser does not know `__has_include`, and no condition matters here.
    plain = ("#if 1" if line.startswith("#if ") else line for line in lines)
    top = _top_level(_parsed("\n".join(plain)))
    comment_starts: dict[int, int] = {}  # by the line that follows a comment
    for node in top:
        first, stop = node.start_point.row, _row_after(node)
        if node.type in ("ERROR", "expression_statement"):
            raise SyntaxError(f"{source}:{first + 1} is not understood as a definition")
        if node.type == "comment":
            if not lines[first][: node.start_point.column].strip():
                comment_starts[stop] = comment_starts.get(first, first)
            continue
        included = _text(node.child_by_field_name("path"))
        if included and (beside := source.parent / included.strip('"')).is_file():
            found += _read(beside)
        elif included not in _ALREADY_INCLUDED:
            comment = "".join(
                f"{line}\n" for line in lines[comment_starts.get(first, first) : first]
            )
            names = frozenset(_names(node))
            function = next(iter(names)) if node.type == "function_definition" else None
            code = "\n".join(lines[first:stop])
            found.append(Definition(source, comment, code, names, tuple(_tokens(node)), function))
    return tuple(dict.fromkeys(found))


def _parsed(text: str) -> Node:
    return Parser(Language(tree_sitter_c.language())).parse(text.encode()).root_node


def _top_level(root: Node) -> list[Node]:
    """The file's pieces. A header's are inside its guard, after the guard's name and `#define`."""
    pieces = []
    for node in root.named_children:
        is_guard = _text(node.child_by_field_name("name")).endswith("_H")
        pieces += node.named_children[2:] if node.type == "preproc_ifdef" and is_guard else [node]
    return pieces


def _row_after(node: Node) -> int:
    """A directive ends with its line break, and anything else within its last line."""
    return node.end_point.row + (node.end_point.column > 0)


def _names(node: Node) -> Iterator[str]:
    if node.type in _CONDITIONALS or node.type == "enumerator_list":
        for child in node.named_children:
            yield from _names(child)
    elif node.type in ("preproc_def", "preproc_function_def", "enumerator"):
        yield _text(node.child_by_field_name("name"))
    elif node.type == "enum_specifier" and (body := node.child_by_field_name("body")):
        yield from _names(body)
    elif kind := node.child_by_field_name("type"):
        yield from _names(kind)
        yield from map(_declared, node.children_by_field_name("declarator"))


def _declared(declarator: Node) -> str:
    """The name inside pointers, brackets and parameters."""
    inner = declarator.child_by_field_name("declarator")
    if declarator.type == "parenthesized_declarator":
        inner = declarator.named_children[0]
    return _declared(inner) if inner else _text(declarator)


def _tokens(node: Node) -> Iterator[str]:
    if node.type == "preproc_arg":  # a macro's body, which the parser leaves as text
        yield from _tokens(_parsed(_text(node)))
    elif node.children:
        for child in node.children:
            yield from _tokens(child)
    elif node.type != "comment":
        yield _text(node)


def _text(node: Node | None) -> str:
    return node.text.decode() if node and node.text else ""
