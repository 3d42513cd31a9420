"""The same as `attnlab train`."""

import sys

from attnlab.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
