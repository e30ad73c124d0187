"""Batch decoding: the same as `jaxdialog decode`."""

import sys

from jaxdialog import cli

if __name__ == "__main__":
    sys.exit(cli.main(["decode", *sys.argv[1:]]))
