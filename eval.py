"""The same as `attnlab eval`."""

import sys

from attnlab.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["eval", *sys.argv[1:]]))
