"""An interpreter of Ethos-U command streams, for the U55, U65 and U85.

It computes what the hardware would: addresses, weights, scales, rounding and tables. It also finds
DMAs and kernels that may overlap for lack of a wait. It knows the modes that Vela uses for the TOSA
that Smidgen writes, and stops at any other. It knows nothing of the model that a stream came from.

    commands -> registers -> u55 or u85 -> kernels, arithmetic -> memory -> hazards
                                 `-> weights, weight_order
"""

from smidgen.arm.ethos_u.interpreter.errors import StreamError, UnknownModeError
from smidgen.arm.ethos_u.interpreter.stream import CommandStream, Slide, stream_runner

__all__ = ["CommandStream", "Slide", "StreamError", "UnknownModeError", "stream_runner"]
