"""The code blocks of docs/verl.md."""

import os
import re
import shlex
from pathlib import Path

TEXT = (Path(__file__).parents[3] / "docs" / "verl.md").read_text()


def block(heading, language):
    return re.search(rf"### {re.escape(heading)}.*?```{language}\n(.*?)```", TEXT, re.DOTALL)[1]


def words(heading):
    return shlex.split(os.path.expandvars(block(heading, "sh").replace("\\\n", " ")))
