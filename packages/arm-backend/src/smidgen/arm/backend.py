"""The entry point through which the `smidgen` command finds this backend. It needs no torch."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from smidgen import arm
from smidgen.arm.specs import TARGETS, EthosUCompileSpec, spec_for
from smidgen.artifacts import Backend
from smidgen.errors import SmidgenError

if TYPE_CHECKING:
    from smidgen.artifacts import Build

_SPEC_FIELDS = {
    "system_config": "system_config",
    "memory_mode": "memory_mode",
    "vela_config": "config_ini",
    "cpu": "cpu",
}
"""The command's options that are fields of an `EthosUCompileSpec`."""


def _compile(model: Any, *, target: str, **options: Any) -> Build:
    spec = spec_for(target)
    given = {option: options.pop(option) for option in _SPEC_FIELDS if option in options}
    if isinstance(spec, EthosUCompileSpec):
        spec = replace(spec, **{_SPEC_FIELDS[option]: value for option, value in given.items()})
    elif given:
        flag = "--" + next(iter(given)).replace("_", "-")
        raise SmidgenError(f"{flag} is a setting of an Ethos-U, not of {target}", "leave it out")
    return arm.compile(model, target=spec, **options)


BACKEND = Backend(
    targets=TARGETS,
    options=frozenset({"allow_cpu", *_SPEC_FIELDS}),
    compile=_compile,
    build_type=lambda: arm.ArmBuild,
)
