"""Picks the definitions that a model needs out of the kernels' C files.

The files are plain C, in which a blank line separates each top-level definition from the next. A
model's source holds only what it calls, so it is short, and no compiler warns of unused functions.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from smidgen.cortex_m.kernels.kernel import CFunction

_COMMENT = re.compile(r"/\*.*?\*/|//[^\n]*", re.DOTALL)
_INCLUDE = re.compile(r'^#include (?:"(.+)"|<.+>).*\n', re.MULTILINE)
_GUARD = re.compile(r"^#ifndef (\w+_H)\n#define \1\n(.*)^#endif.*\Z", re.MULTILINE | re.DOTALL)
_FUNCTION = re.compile(r"^static [^(=\[]*?(\w+)\(", re.MULTILINE)
_OTHER_NAMES = (
    re.compile(r"\Atypedef .*?(\w+);\Z", re.DOTALL),
    re.compile(r"^static const [^(=\[]*?(\w+)(?:\[| =)", re.MULTILINE),
    re.compile(r"^#define (\w+)", re.MULTILINE),
)
_ENUM = re.compile(r"\A(?:typedef )?enum \{(.*)\}", re.DOTALL)
_ALREADY_INCLUDED = {f"#include <{name}.h>" for name in ("stddef", "stdint", "string")}


@dataclass(frozen=True, eq=False)
class Definition:
    """One top-level piece of a C file, with the comment above it.

    Attributes:
        names: What it defines. A piece that defines nothing known comes with all of its file.
        tokens: Its words and signs, without comments.
    """

    source: Path
    text: str
    names: frozenset[str]
    tokens: tuple[str, ...]

    @property
    def function(self) -> str | None:
        """The name of the function, if it is one."""
        found = _FUNCTION.search(self.text)
        return found[1] if found else None

    def with_attributes(self, attributes: str) -> str:
        """Its text, with `attributes` before a function."""
        return _FUNCTION.sub(lambda found: f"{attributes}{found[0]}", self.text)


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
    text = _GUARD.sub(r"\2", source.read_text(encoding="utf-8"))
    found: list[Definition] = []
    for include in _INCLUDE.finditer(text):
        if include[1] and (source.parent / include[1]).is_file():
            found += _read(source.parent / include[1])
        elif (line := include[0].strip()) not in _ALREADY_INCLUDED:
            found.append(Definition(source, line, frozenset(), ()))
    for piece in _pieces(_INCLUDE.sub("", text)):
        if code := _COMMENT.sub("", piece).strip():
            tokens = tuple(re.findall(r"\w+|\S", code))
            found.append(Definition(source, piece, _names(code), tokens))
    return tuple(dict.fromkeys(found))


def _pieces(text: str) -> Iterator[str]:
    """The paragraphs of a file, with those inside braces, comments and `#if` kept together."""
    piece = ""
    for paragraph in text.split("\n\n"):
        piece = f"{piece}\n\n{paragraph}".strip("\n")
        code = _COMMENT.sub("", piece)
        closed = code.count("{") == code.count("}") and code.count("#if") == code.count("#endif")
        if closed and "/*" not in code:
            yield piece
            piece = ""


def _names(code: str) -> frozenset[str]:
    names = {name for pattern in (_FUNCTION, *_OTHER_NAMES) for name in pattern.findall(code)}
    if enum := _ENUM.search(code):
        names.update(re.findall(r"(?:^|,)\s*(\w+)", enum[1]))
    return frozenset(names)
