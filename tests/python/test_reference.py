"""The manual's lists of names agree with the code, and its links lead somewhere."""

import inspect
import re

import pytest
from repository import PAGES, ROOT

import seqfuse
import seqfuse.torch as sf

ONLY_RETURNED = (
    seqfuse.ClassifierModel,
    seqfuse.EncoderModel,
    seqfuse.GeneratorModel,
    seqfuse.Operator,
    seqfuse.RecurrentModel,
    seqfuse.RecurrentStream,
    seqfuse.Result,
    sf.Comparison,
    sf.Report,
)


def is_ours(function):
    is_python = inspect.isfunction(function) or inspect.ismethod(function)
    return is_python and function.__module__.startswith("seqfuse.")


def signature_of(value):
    """Without annotations or self. Nothing, unless users call it and we wrote it in Python."""
    function = value.__init__ if inspect.isclass(value) else value
    if value in ONLY_RETURNED or not is_ours(function):
        return ""
    parameters = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return str(inspect.Signature(bare))


def members_of(kind):
    """Its own methods and properties. A module's forward counts where it takes extras."""
    for name, member in vars(kind).items():
        is_public = name == "__call__" or not (name.startswith("_") or name == "extra_repr")
        is_code = callable(getattr(kind, name, None)) or isinstance(member, property)
        if is_public and is_code and (name != "forward" or "*, " in signature_of(member)):
            yield name


def public_names(module):
    found = {name: getattr(module, name) for name in module.__all__}
    for name, kind in list(found.items()):
        if inspect.isclass(kind):
            found |= {f"{name}.{member}": getattr(kind, member) for member in members_of(kind)}
    return {name: signature_of(value) for name, value in found.items()}


@pytest.mark.parametrize("module", [seqfuse, sf, sf.functional, sf.cuda], ids=lambda m: m.__name__)
def test_the_reference_has_each_public_name_and_its_signature(module):
    page = (ROOT / "docs/python.md").read_text()
    section = page.partition(f"\n## `{module.__name__}`\n")[2].partition("\n## ")[0]
    rows = re.findall(r"^\| `([\w.]+)(\(.*?\))?` \|", section, re.MULTILINE)
    assert dict(rows) == public_names(module)


def test_the_table_has_each_environment_variable():
    reading = re.compile(r'(?:getenv\(|environ\.get\(|environ\[)"(SEQFUSE_\w+)"')
    sources = [
        file
        for folder in ("src", "python", "tests")
        for file in (ROOT / folder).rglob("*")
        if file.suffix in (".h", ".cc", ".cu", ".py")
    ]
    read = {name for file in sources for name in reading.findall(file.read_text())}
    page = (ROOT / "docs/environment.md").read_text()
    assert set(re.findall(r"^\| `(SEQFUSE_\w+)`", page, re.MULTILINE)) == read


def prose_of(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", prose_of(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors_of(target), f"{path}#{anchor}"
