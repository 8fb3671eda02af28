"""Where the manual and the examples are, and a way to run a script from there."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "build" / "examples"
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def python(*arguments):
    return subprocess.check_output([sys.executable, *arguments], text=True, cwd=ROOT)
