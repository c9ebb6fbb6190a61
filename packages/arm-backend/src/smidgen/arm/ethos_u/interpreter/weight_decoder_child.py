"""Answers each compressed weight stream on standard input with its int16 weights.

Both come after their length in bytes. This runs as a script, in a process of its own, because
Vela's decoder ends its process on a stream that is damaged.
"""

import sys
from array import array


def main() -> None:
    from ethosu import mlw_codec  # noqa: PLC0415 (it comes with an extra)

    while header := sys.stdin.buffer.read(8):
        compressed = bytearray(sys.stdin.buffer.read(int.from_bytes(header, "little")))
        weights = array("h", mlw_codec.decode(compressed)).tobytes()
        sys.stdout.buffer.write(len(weights).to_bytes(8, "little") + weights)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    main()
