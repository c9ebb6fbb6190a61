"""`python -m smidgen.cli`, for where the `smidgen` script is not on the path."""

import sys

from smidgen.cli import main

if __name__ == "__main__":
    sys.exit(main())
