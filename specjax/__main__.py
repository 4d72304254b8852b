"""`python -m specjax`."""

from specjax.cli import main

main()
