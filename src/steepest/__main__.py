"""`python -m steepest`."""

import sys

from steepest.cli.arguments import main

if __name__ == "__main__":
    sys.exit(main())
