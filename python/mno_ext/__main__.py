"""`python -m mno_ext`, the same as the `mno` command."""

import sys

from mno_ext.cli import main

if __name__ == "__main__":
    sys.exit(main())
