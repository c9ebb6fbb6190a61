"""Users' text and bytes as C: identifiers, comments, strings and initializers."""

from __future__ import annotations

import re
import unicodedata

# A model's header is on the include path, where one of these names would hide the C library's.
_LIBRARY_HEADERS = frozenset(
    """alloca arduino assert complex ctype endian errno features fenv float inttypes limits locale
    malloc math memory newlib setjmp signal stdalign stdarg stdatomic stdbool stddef stdint stdio
    stdlib string strings threads time unistd wchar wctype""".split()  # noqa: SIM905
)
_KEYWORDS = frozenset(
    """and asm auto bool break case catch char class const continue default delete do double else
    enum explicit export extern false float for friend goto if inline int linux long mutable
    namespace new not operator or private protected public register restrict return short signed
    sizeof static struct switch template this throw true try typedef typename union unix unsigned
    using virtual void volatile while xor NULL""".split()  # noqa: SIM905
)
"""Of C and C++, the macros that compilers define without an underscore, and `NULL`."""

_NAME_LIMIT = 48
_BYTES_PER_LINE = 24
_DECIMALS = [f"{value}," for value in range(256)]


def c_identifier(text: str) -> str:
    """ASCII letters, digits and single underscores from `text`; empty if it has none of them."""
    plain = unicodedata.normalize("NFKD", text)
    plain = "".join(char for char in plain if not unicodedata.combining(char))
    return re.sub(r"[^A-Za-z0-9]+", "_", plain).strip("_")


def model_name(text: str) -> str:
    """The name of a model's files, and the prefix of its symbols. A valid name stays as it is."""
    name = c_identifier(text)[:_NAME_LIMIT].rstrip("_")
    if not name[:1].isalpha():
        name = f"model_{name}"[:_NAME_LIMIT].rstrip("_")
    return f"{name}_model" if name.lower() in _LIBRARY_HEADERS else name


def is_bank_name(text: str) -> bool:
    """Whether it can name a member of a struct, and be part of a macro's name."""
    plain = text == c_identifier(text) and text[:1].isalpha() and len(text) <= _NAME_LIMIT
    return plain and text not in _KEYWORDS


def c_comment(text: str) -> str:
    """`text` on one line, unable to end a `/* */` comment or to draw a warning inside it."""
    visible = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
    # A space goes into each comment mark and trigraph, and after a final backslash.
    return re.sub(r"(?<=\*)(?=/)|(?<=/)(?=\*)|(?<=\?)(?=\?)|(?<=[\\*/])$", " ", visible)


def c_string(text: str) -> str:
    """A string literal that holds `text` as UTF-8."""
    characters = (
        chr(byte) if 32 <= byte < 127 and chr(byte) not in '"\\?' else f"\\{byte:03o}"
        for byte in text.encode(errors="replace")
    )
    return f'"{"".join(characters)}"'


def c_bytes(data: bytes) -> str:
    """The indented lines between the braces of a `uint8_t` array."""
    return "\n".join(
        "    " + "".join(map(_DECIMALS.__getitem__, data[start : start + _BYTES_PER_LINE]))
        for start in range(0, len(data), _BYTES_PER_LINE)
    )
