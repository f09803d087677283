"""The commands in the README and the docs run, and print what is shown. UPDATE_DOCS=1 rewrites the outputs."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import textwrap
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path

import pytest

from batchcli.cli.main import batchcli as commands
from tests.forks import stand_in
from tests.support import ROOT, SAMPLES, process

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(console|python)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
# One option in a command's help, with the indented lines that continue it.
OPTION = re.compile(r"^  (?:-\w, )?--\S.*\n(?: {3,}.*\n)*", re.MULTILINE)
# A block that needs one of these is passed over where it is missing, but never in CI.
TOOLS = {
    "jq": (r"\bjq ", shutil.which("jq")),
    "GNU parallel": (r"\bparallel ", shutil.which("parallel")),
    "torch": ("import torch", find_spec("torch")),
    "transformers": ("import transformers", find_spec("torch") and find_spec("transformers")),
    "TRL": ("import trl|from trl", find_spec("trl")),
    "the Hub": (r"--tokenizer \S+/|from_pretrained", os.environ.get("BATCHCLI_TEST_HUB")),
    "Pillow": ("from PIL", find_spec("PIL")),
    "Dask": ("--cluster", find_spec("distributed")),
}
needs_a_shell = pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")


def environment():
    return os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "COLUMNS": "100",
        "LC_ALL": "C",
    }


def shell(command, first_on_path=None, **settings):
    variables = environment()
    if first_on_path:
        variables["PATH"] = f"{first_on_path}{os.pathsep}{variables['PATH']}"
    done = subprocess.run(
        ["bash", "-o", "pipefail", "-c", command],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=variables,
        timeout=120,
        **settings,
    )
    assert done.returncode == 0, f"{command}\n{done.stdout.decode()}"
    return done.stdout.decode()


@pytest.fixture(scope="module")
def warm_shell(tmp_path_factory):
    if os.name != "posix":
        yield shell
        return
    with stand_in(folder := tmp_path_factory.mktemp("bin")) as line:
        yield partial(shell, first_on_path=folder, pass_fds=[line])


def rerun(shell, block):
    language, body = block.groups()
    if lacking := [
        name for name, (word, is_there) in TOOLS.items() if re.search(word, body) and not is_there
    ]:
        assert not os.environ.get("DOCS_NEED_ALL_TOOLS"), f"the docs need {lacking}"
        return block[0]
    if language == "python":
        subprocess.run([sys.executable, "-c", body], check=True)
        return block[0]
    typed = [line for line in body.splitlines() if line.startswith("$ ")]
    return "```console\n" + "".join(f"{line}\n{shell(line[2:])}" for line in typed) + "```"


def assert_current(page, text):
    if os.environ.get("UPDATE_DOCS"):
        page.write_text(text, encoding="utf-8")
    assert page.read_text(encoding="utf-8") == text


@cache
def helps():
    return {
        name: process(name, "--help", env=environment()).stdout.decode()
        for name in commands.list_commands(None)
    }


@pytest.mark.slow
@needs_a_shell
@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text("utf-8"))], ids=lambda page: page.name
)
def test_examples_print_what_is_shown(page, warm_shell):
    shutil.copytree(SAMPLES, "sample_data")
    # The README's lines go through the installed script.
    run = partial(rerun, shell if page == PAGES[0] else warm_shell)
    assert_current(page, BLOCK.sub(run, page.read_text(encoding="utf-8")))


def describe(entry):
    """Return an option's entry in the help without its short flag and its layout."""
    return " ".join(entry[entry.index("--") :].split())


def reference_section(name):
    """Return a command's help as a section of the manual, less the options that are described under `split`."""
    text = helps()[name]
    of_split = {describe(entry) for entry in OPTION.findall(helps()["split"])}
    entries = [] if name == "split" else OPTION.findall(text)
    shared = [entry for entry in entries if describe(entry) in of_split or "--help" in entry]
    for entry in shared:
        text = text.replace(entry, "")
    text = re.sub(r"\n\S.*:\n(?=\n|\Z)", "", text)  # headings with no option left
    flags = [f"`{describe(entry).split()[0]}`" for entry in shared if "--help" not in entry]
    sentence = f"It also takes these options of [`split`](#batchcli-split): {', '.join(flags)}."
    also = f"\n{textwrap.fill(sentence, 120, break_on_hyphens=False)}\n" if flags else ""
    return f"\n## batchcli {name}\n\n```text\n{text}```\n{also}"


def test_the_option_reference_is_the_help():
    sections = [reference_section(name) for name in helps()]
    page = ROOT / "docs" / "options.md"
    assert_current(page, page.read_text(encoding="utf-8").split("\n## batchcli ")[0] + "".join(sections))


@pytest.mark.slow
@needs_a_shell
def test_the_examples_in_the_help_run(warm_shell):
    shutil.copytree(SAMPLES, ".", dirs_exist_ok=True)
    examples = [
        line
        for text in helps().values()
        for line in text.split("Examples:\n")[1].split("\n\n")[0].splitlines()
    ]
    assert len(examples) > 4
    for example in examples:
        warm_shell(example)


def test_the_readmes_first_line_prints_100_batches():
    line = re.search(r"```sh\n(.*)\n", PAGES[0].read_text(encoding="utf-8"))[1]
    program, *arguments = shlex.split(line.split(" && ")[-1])
    assert (program, len(process(*arguments, cwd=ROOT).batches)) == ("batchcli", 100)


def test_links_lead_somewhere_and_every_page_is_linked():
    linked = {
        (page.parent / target).resolve()
        for page in PAGES
        for target in re.findall(r"\]\(([\w./-]+)(?:#[\w-]+)?\)", page.read_text(encoding="utf-8"))
    }
    assert [path for path in linked if not path.exists()] == []
    assert {page.resolve() for page in PAGES[1:]} <= linked


def test_links_to_a_section_find_its_heading():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
        return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]

    links = [
        (page.parent / target if target else page, anchor)
        for page in PAGES
        for target, anchor in re.findall(r"\]\(([\w./-]*)#([\w-]+)\)", page.read_text(encoding="utf-8"))
    ]
    assert links
    assert [(page.name, anchor) for page, anchor in links if anchors(page).count(anchor) != 1] == []
