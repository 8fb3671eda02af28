"""The examples in the README, the docs and examples/ run."""

import re

import pytest
from repository import PAGES, ROOT, python

TUTORIAL = ROOT / "docs" / "tutorial.md"


def programs_in(page):
    """Each block stands alone, but the tutorial's go on from each other."""
    blocks = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    return ["\n".join(blocks)] if page == TUTORIAL else blocks


BLOCKS = {
    f"{page.relative_to(ROOT)}-{index}": code
    for page in PAGES
    for index, code in enumerate(programs_in(page))
}


@pytest.mark.parametrize("name", BLOCKS)
def test_a_code_block_runs(name):
    exec(compile(BLOCKS[name], name, "exec"), {"__name__": "__main__"})


def test_the_demo_agrees_with_stock():
    report = python("examples/demo.py", "--steps", "4")
    assert report.count("The losses differ by 0.00%") == 2
    assert re.findall(r"(\w+): seqfuse .* error", report) == ["exact", "bfloat16", "int8"] * 3


def test_both_policies_learn():
    report = python("examples/recurrent_policy.py", "--updates", "30")
    rewards = re.search(r"update +30: reward a step: loop (\S+), seqfuse (\S+)", report)
    assert min(map(float, rewards.groups())) > 0.35  # Guessing earns 0.25.


def test_embed_lines_finds_the_paraphrase(tmp_path):
    lines = ["The cat sat on the mat.", "Interest rates rose again.", "A cat is sitting on a rug."]
    (tmp_path / "lines.txt").write_text("\n".join(lines))
    first, second = python("examples/embed_lines.py", tmp_path / "lines.txt").splitlines()[:2]
    assert first.endswith(lines[0]) and second.endswith(lines[2])


def test_the_module_describes_the_installation():
    fields = [line.partition(":")[0] for line in python("-m", "seqfuse").splitlines()[1:]]
    assert fields == ["instruction set", "threads", "devices", "implementations", "operators"]
