"""The codes of the commands, and the registers that they set, under Arm's names."""

from __future__ import annotations

from collections.abc import Mapping
from enum import IntEnum

from smidgen.arm.ethos_u.interpreter.commands import LONG, Command
from smidgen.arm.ethos_u.interpreter.errors import StreamError, UnknownModeError


class Operation(IntEnum):
    """The commands that set no register."""

    STOP = 0
    CONV = 2
    DEPTHWISE = 3
    POOL = 5
    ELEMENTWISE = 6
    DMA_START = 16
    DMA_WAIT = 17
    KERNEL_WAIT = 18


def _from(code: int, names: str) -> dict[int, str]:
    """Registers with consecutive codes."""
    return dict(enumerate(names.split(), code))


def _feature_map(name: str, short: int, long: int) -> dict[int, str]:
    bases = " ".join(f"{name}_BASE{tile}" for tile in range(4))
    return {
        **_from(short + 10, f"{name}_WIDTH0_M1 {name}_HEIGHT0_M1 {name}_HEIGHT1_M1"),
        short + 15: f"{name}_REGION",
        **_from(LONG + long, f"{bases} {name}_STRIDE_X {name}_STRIDE_Y {name}_STRIDE_C"),
    }


_COMMON = {
    **_feature_map("IFM", 0x100, 0x00),
    **_feature_map("OFM", 0x110, 0x10),
    **_feature_map("IFM2", 0x180, 0x80),
    **_from(0x100, "IFM_PAD_TOP IFM_PAD_LEFT IFM_PAD_RIGHT IFM_PAD_BOTTOM"),
    **_from(0x104, "IFM_DEPTH_M1 IFM_PRECISION"),
    0x107: "IFM_UPSCALE",
    0x109: "IFM_ZERO_POINT",
    **_from(0x111, "OFM_WIDTH_M1 OFM_HEIGHT_M1 OFM_DEPTH_M1 OFM_PRECISION"),
    **_from(0x115, "OFM_BLK_WIDTH_M1 OFM_BLK_HEIGHT_M1 OFM_BLK_DEPTH_M1 OFM_ZERO_POINT"),
    **_from(0x120, "KERNEL_WIDTH_M1 KERNEL_HEIGHT_M1 KERNEL_STRIDE"),
    **_from(0x124, "ACC_FORMAT ACTIVATION ACTIVATION_MIN ACTIVATION_MAX"),
    **_from(0x128, "WEIGHT_REGION SCALE_REGION"),
    **_from(0x12F, "BLOCKDEP DMA0_SRC_REGION DMA0_DST_REGION DMA0_SIZE0 DMA0_SIZE1"),
    0x180: "IFM2_BROADCAST",
    0x185: "IFM2_PRECISION",
    0x189: "IFM2_ZERO_POINT",
    **_from(LONG + 0x20, "WEIGHT_BASE WEIGHT_LENGTH SCALE_BASE SCALE_LENGTH OFM_SCALE"),
    **_from(LONG + 0x30, "DMA0_SRC DMA0_DST DMA0_LEN"),
    **_from(LONG + 0x90, "WEIGHT1_BASE WEIGHT1_LENGTH"),
}

U55_REGISTERS = {
    **_COMMON,
    0x10D: "IFM_IB_END",
    0x123: "PARALLEL_MODE",
    0x12D: "AB_START",
    0x181: "IFM2_SCALAR",
    0x18D: "IFM2_IB_START",
    **_from(LONG + 0x25, "OPA_SCALE OPB_SCALE"),
    **_from(LONG + 0x92, "SCALE1_BASE SCALE1_LENGTH"),
}
"""The U65 has the same."""

U85_REGISTERS = {
    **_COMMON,
    0x108: "IFM_BROADCAST",
    0x12E: "WEIGHT_FORMAT",
    0x134: "DMA0_IDX_REGION",
    **_from(LONG + 0x25, "IFM_SCALE IFM2_SCALE OP_SCALAR"),
    **_from(LONG + 0x33, "DMA0_SRC_STRIDE0 DMA0_SRC_STRIDE1 DMA0_DST_STRIDE0 DMA0_DST_STRIDE1"),
    **_from(LONG + 0x37, "DMA0_IDX DMA0_IDX_MAX DMA0_IDX_SKIP1"),
    **_from(LONG + 0x92, "WEIGHT2_BASE WEIGHT2_LENGTH WEIGHT3_BASE WEIGHT3_LENGTH"),
}


class Registers(dict[str, int]):
    """Values by name. They last from one operation to the next.

    Args:
        names: The name for each code.
        known_bits: For a register that selects modes, the bits whose meaning is known.
    """

    def __init__(self, names: Mapping[int, str], known_bits: Mapping[str, int]) -> None:
        super().__init__()
        self._names, self._known_bits = names, known_bits

    def set(self, command: Command) -> None:
        name = self._names.get(command.code)
        if name is None:
            raise UnknownModeError(f"the interpreter does not know the command {command.code:#x}")
        if command.value & ~self._known_bits.get(name, -1):
            raise UnknownModeError(f"the interpreter does not know {name} = {command.value:#x}")
        self[name] = command.value

    def __missing__(self, name: str) -> int:
        raise StreamError(f"it needs the register {name}, which nothing has set")

    def bits(self, name: str, lowest: int, count: int = 1) -> int:
        return (self[name] >> lowest) & ((1 << count) - 1)

    def integer(self, name: str, width: int, signed: bool = True) -> int:
        """The register's low `width` bits as a number."""
        value = self.bits(name, 0, width)
        return value - (1 << width) if signed and value >> (width - 1) else value

    def size(self, name: str) -> int:
        """A size, which its register holds less one."""
        return self[f"{name}_M1"] + 1
