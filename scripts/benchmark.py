"""Measure speed on this machine. The same as `specjax bench`."""

import sys

from specjax.cli import main

if __name__ == "__main__":
    main(["bench", *sys.argv[1:]])
