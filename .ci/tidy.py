"""Runs clang-tidy on each of the project's files that the given build compiles."""

import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

build = Path(sys.argv[1]).resolve()
# The CUDA sources are checked as the emulator compiles them.
commands = json.loads((build / "compile_commands.json").read_text())
commands = [command for command in commands if " -x cu " not in command["command"]]
for command in commands:  # GCC's precompiled headers are not Clang's.
    command["command"] = re.sub(r"-include \S+cmake_pch.hxx", "", command["command"])
database = build / "tidy"
database.mkdir(exist_ok=True)
(database / "compile_commands.json").write_text(json.dumps(commands))
tracked = subprocess.check_output(
    ["git", "ls-files", "-co", "--exclude-standard", "*.cc", "*.cu"], text=True
).split()
files = {command["file"] for command in commands} & {str(Path(name).resolve()) for name in tracked}


# PyPI's clang-tidy comes without omp.h.
gcc_headers = subprocess.check_output(["g++", "-print-file-name=include"], text=True).strip()


def passes(file: str) -> bool:
    result = subprocess.run(
        ["clang-tidy", "-p", database, "--quiet", f"--extra-arg=-idirafter{gcc_headers}", file],
        capture_output=True,
        text=True,
    )
    if result.returncode != 0:
        print(result.stdout, result.stderr, flush=True)
    return result.returncode == 0


with ThreadPoolExecutor(os.cpu_count()) as pool:
    verdicts = list(pool.map(passes, sorted(files)))
print(f"clang-tidy: {sum(verdicts)} of {len(verdicts)} files are clean")
sys.exit(not (verdicts and all(verdicts)))
