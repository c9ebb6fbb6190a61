"""Compile specs: a target with its settings. Importing them does not import torch."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, TypeAlias

from smidgen.arm import limits
from smidgen.arm.limits import Limits
from smidgen.errors import SmidgenError
from smidgen.errors.suggestions import nearest_target


@dataclass(frozen=True)
class _Npu:
    limits: Limits
    macs: tuple[int, ...]
    system_config: str
    memory_mode: str


_NPUS = {
    "ethos-u55": _Npu(
        limits.ETHOS_U55, (32, 64, 128, 256), "Ethos_U55_High_End_Embedded", "Shared_Sram"
    ),
    "ethos-u65": _Npu(limits.ETHOS_U65, (256, 512), "Ethos_U65_High_End", "Dedicated_Sram_384KB"),
    "ethos-u85": _Npu(
        limits.ETHOS_U85, (128, 256, 512, 1024, 2048), "Ethos_U85_SYS_DRAM_Mid", "Shared_Sram"
    ),
}

_ETHOS_U_TARGETS = {
    f"{family}-{macs}": f"{family.title()} NPU with {macs} MACs per cycle"
    for family, npu in _NPUS.items()
    for macs in npu.macs
}
_TOSA_TARGETS = {
    "tosa-int": "TOSA 1.0, integer profile",
    "tosa-fp": "TOSA 1.0, floating-point profile, without quantization",
}
_TOSA_SPELLINGS = {
    "tosa-1.0+int": "tosa-int",
    "tosa-1.0+int+int16": "tosa-int",
    "tosa-1.0+fp": "tosa-fp",
}

TARGETS = {
    **_ETHOS_U_TARGETS,
    **_TOSA_TARGETS,
    "vgf": "VGF for Vulkan; integer with calibration, floating-point without",
}
"""Each target's name and description."""


@dataclass(frozen=True)
class TosaCompileSpec:
    """A plain TOSA 1.0 file.

    Attributes:
        target: `tosa-int` or `tosa-fp`, also spelled `TOSA-1.0+INT` and `TOSA-1.0+FP`.
    """

    target: str = "tosa-int"

    def __post_init__(self) -> None:
        name = _TOSA_SPELLINGS.get(self.target.lower(), self.target)
        object.__setattr__(self, "target", _known(name, _TOSA_TARGETS))

    @property
    def limits(self) -> Limits:
        """What the target can run as one operator."""
        return limits.TOSA_INTEGER if self.target == "tosa-int" else limits.TOSA_FLOAT


@dataclass(frozen=True)
class EthosUCompileSpec:
    """An Ethos-U NPU in a system.

    Attributes:
        target: The NPU and its MACs per cycle, such as `ethos-u55-128`.
        system_config: A `System_Config` section of `config_ini`. The default is Arm's high-end
            system for a U55 or U65, and its mid-range one with DRAM for a U85.
        memory_mode: A `Memory_Mode` section of `config_ini`. The default is `Shared_Sram`, or
            `Dedicated_Sram_384KB` for a U65.
        extra_flags: Further arguments for Vela, such as `("--optimise", "Size")`.
        config_ini: Your own `vela.ini`, instead of the one that comes with Vela.
        cpu: The Cortex-M beside the NPU, for operators that `allow_cpu` leaves on it.
    """

    target: str = "ethos-u55-128"
    system_config: str | None = None
    memory_mode: str | None = None
    extra_flags: tuple[str, ...] = ()
    config_ini: str | os.PathLike[str] | None = None
    cpu: str = "cortex-m55"

    def __post_init__(self) -> None:
        object.__setattr__(self, "target", _known(self.target, _ETHOS_U_TARGETS))
        object.__setattr__(self, "extra_flags", _flags(self.extra_flags, "extra_flags"))
        object.__setattr__(self, "system_config", self.system_config or self._npu.system_config)
        object.__setattr__(self, "memory_mode", self.memory_mode or self._npu.memory_mode)

    @property
    def limits(self) -> Limits:
        """What the target can run as one operator."""
        return self._npu.limits

    @property
    def family(self) -> str:
        """The target without its MACs, such as `ethos-u55`."""
        return self.target.rpartition("-")[0]

    @property
    def macs(self) -> int:
        """The NPU's MACs per cycle."""
        return int(self.target.rpartition("-")[2])

    @property
    def _npu(self) -> _Npu:
        return _NPUS[self.family]


@dataclass(frozen=True)
class VgfCompileSpec:
    """A VGF for Vulkan: integer if the model is quantized or calibrated, else floating-point.

    Attributes:
        tosa_spec: `TOSA-1.0+INT` always quantizes, and `TOSA-1.0+FP` never does.
        compiler_flags: Further arguments for the ML SDK's model converter.
    """

    tosa_spec: str = "TOSA-1.0+INT+FP"
    compiler_flags: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "tosa_spec", self.tosa_spec or VgfCompileSpec.tosa_spec)
        object.__setattr__(self, "compiler_flags", _flags(self.compiler_flags, "compiler_flags"))
        _profiles_in(self.tosa_spec)

    @property
    def target(self) -> Literal["vgf"]:
        """The target's name."""
        return "vgf"

    @property
    def limits(self) -> Limits:
        """What the target can run as one operator."""
        return limits.VGF


CompileSpec: TypeAlias = TosaCompileSpec | EthosUCompileSpec | VgfCompileSpec


def spec_for(target: str | CompileSpec) -> CompileSpec:
    """The compile spec with a target's default settings; a spec is returned as it is."""
    if isinstance(target, CompileSpec):
        return target
    name = _known(_TOSA_SPELLINGS.get(str(target).lower(), str(target)), TARGETS)
    if name in _ETHOS_U_TARGETS:
        return EthosUCompileSpec(name)
    return TosaCompileSpec(name) if name in _TOSA_TARGETS else VgfCompileSpec()


def profiles_of(spec: CompileSpec) -> set[str]:
    """Which of `int` and `fp` a model may be compiled to."""
    if isinstance(spec, VgfCompileSpec):
        return _profiles_in(spec.tosa_spec)
    return {"int" if spec.limits.integer else "fp"}


def _profiles_in(tosa_spec: str) -> set[str]:
    version, *parts = str(tosa_spec).lower().split("+")
    if version != "tosa-1.0" or not (profiles := {"int", "fp"}.intersection(parts)):
        raise SmidgenError(
            f"there is no TOSA specification {tosa_spec!r}",
            "choose TOSA-1.0+INT, TOSA-1.0+FP or TOSA-1.0+INT+FP",
        )
    return profiles


def _flags(given: Iterable[str] | None, name: str) -> tuple[str, ...]:
    if isinstance(given, str):
        raise SmidgenError(f"{name} is one string", "give a list with one item for each argument")
    return tuple(given or ())


def _known(name: str, targets: dict[str, str]) -> str:
    if name.lower() in targets:
        return name.lower()
    nearest = nearest_target(name, targets)
    hint = f"did you mean {nearest}? " if nearest else ""
    raise SmidgenError(f"there is no target '{name}'", f"{hint}choose from {', '.join(targets)}")
