"""The code blocks of docs/extending.md."""

import re

from runs import ROOT

BLOCKS = re.findall(r"^```(?:python|gin)\n(.*?)^```", (ROOT / "docs/extending.md").read_text(), re.M | re.S)
# The examples whose first line names their file, as in `# mine.py`.
FILES = {name[1]: block for block in BLOCKS if (name := re.match(r"# (\w+\.(?:py|gin))\n", block))}
