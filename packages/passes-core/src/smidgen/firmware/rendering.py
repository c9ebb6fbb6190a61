"""The text templates of this package, and the filters that keep users' text harmless in them."""

from __future__ import annotations

from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined

from smidgen.firmware.c_text import c_bytes, c_comment, c_string


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("smidgen.firmware"),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(comment=c_comment, string=c_string, bytes=c_bytes)
    return environment


def render(template: str, name: str, **values: object) -> bytes:
    """`templates/<template>.j2` for the model `name`, which it also sees as `NAME`."""
    loaded = _environment().get_template(f"{template}.j2")
    return loaded.render(name=name, NAME=name.upper(), **values).encode()
