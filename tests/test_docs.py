"""Runs the examples of the manual, each page from top to bottom in a folder of its own.

A `python` block is run, or written to a file if its first line is `# name.py`; likewise `toml`.
In a `console` block each `$ gradwalk` line is run, and must print the lines that follow it, where
`...` matches anything. Other blocks, and those after `<!-- not run -->`, are left alone.
"""

import linecache
import re
import shlex
import shutil
from pathlib import Path

import pytest

from gradwalk.viz.cli.main import COMMANDS, main, parser_of
from support import record_file
from support.ui import opened, piloted

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"(<!-- not run -->\s*)?^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
LINK = re.compile(r"\]\(([^)#:\s]+)(?:#[^)]*)?\)")
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@each_page
def test_the_examples_run(page, tmp_path, monkeypatch, capfd, in_process):
    for folder in ("examples", "tests/cases"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for number, (skipped, language, text) in enumerate(BLOCK.findall(page.read_text("utf-8"))):
        if skipped:
            continue
        if language in ("python", "toml") and (file := re.match(r"# (\S+\.(?:py|toml))\n", text)):
            Path(file[1]).write_text(text, encoding="utf-8")
        elif language == "python":
            script = tmp_path / f"block_{number}.py"
            script.write_text(text, encoding="utf-8")
            linecache.checkcache()
            namespace["__file__"] = str(script)
            exec(compile(text, str(script), "exec"), namespace)
        elif language == "console":
            for session in re.split(r"^\$ ", text, flags=re.MULTILINE)[1:]:
                run_command(*session.replace("\\\n", " ").splitlines(), capfd=capfd)


@each_page
def test_the_links_lead_somewhere(page):
    prose = re.sub(r"`[^`]*`", "", BLOCK.sub("", page.read_text("utf-8")))
    assert [link for link in LINK.findall(prose) if not (page.parent / link).exists()] == []


@piloted
async def test_the_walkthroughs_keys_lead_where_it_says():
    text = (ROOT / "docs" / "walkthrough.md").read_text("utf-8")
    rows = re.findall(r"^\| (`.*?`) \| the (\w+) `(\w+)` of iteration (\d)", text, re.MULTILINE)
    assert len(rows) > 5
    async with opened(record_file(ROOT / "examples" / "drag.py")) as user:
        for keys, phase, op, iteration in rows:
            await user.press(*keys.replace("`", "").split())
            assert user.where == (phase, op, int(iteration))


def run_command(line, *shown, capfd):
    program, *words = shlex.split(line, comments=True)
    if program != "gradwalk":
        return
    command = words[0] if words[0] in (*COMMANDS, "--help", "--version") else "view"
    if command == "view" or (command == "demo" and len(words) > 1):
        own = words[words[0] == command : words.index("--") if "--" in words else None]
        parser_of(command).parse_args(own)
        return
    capfd.readouterr()
    status = main(words)
    printed = "".join(capfd.readouterr())
    assert status in (0, 1), f"$ {line}\n{printed}"
    for expected in shown:
        pattern = ".*".join(re.escape("".join(part.split())) for part in expected.split("..."))
        found = re.search(pattern, "".join(printed.split()))
        assert found, f"$ {line}\ndoes not print\n{expected}\nbut\n{printed}"
