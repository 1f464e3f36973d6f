"""`python -m inputfns` is the command `inputfns`."""

import sys

from inputfns.command_line import main

if __name__ == "__main__":
    sys.exit(main())
