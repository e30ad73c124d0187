"""`python -m jaxdialog.main --config=configs/NAME.py[:VARIANT]`: the same as `jaxdialog train`."""

import sys

from jaxdialog import cli

if __name__ == "__main__":
    sys.exit(cli.main(["train", *sys.argv[1:]]))
