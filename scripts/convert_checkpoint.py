"""Convert a Hugging Face checkpoint to an Orbax folder. The same as `specjax convert`."""

import sys

from specjax.cli import main

if __name__ == "__main__":
    main(["convert", *sys.argv[1:]])
