"""What an export gives away. Whatever a script calls SECRET must not be in it."""

import json
import re
import textwrap

import pytest

from gradwalk.tracer.launch import record_script
from gradwalk.tracer.recorder import Options
from gradwalk.tracer.store import Site
from gradwalk.viz import export
from gradwalk.viz.pictures import ExportError
from gradwalk.viz.pictures.disclosure.paths import short_names, without_paths
from gradwalk.viz.pictures.disclosure.statements import only_statements
from support import record_source

SCRIPT = '''\
"""SECRET docstring"""
import sys
import torch
from library import scaled

TOKEN = "SECRET"
print(TOKEN, sys.argv)
é = "SECRET ééééééé"; w = torch.ones(3, requires_grad=True); b = "SECRET"  # SECRET
losses = {}
table = {"key": "SECRET", "act": lambda x: x.relu()}


@torch.enable_grad()
def train(key="SECRET"):
    """SECRET"""
    for i in range(2):
        if i == 5: print("SECRET")
        elif i == 6:
            print("SECRET")
        else:
            h = torch.einsum(  # SECRET
                "i,i->i",

                w, w,
            )
    try:
        losses["/SECRET/a.wav"] = scaled(table["act"](h) * len("/SECRET/My SECRET/x.pt"))
    except KeyError:
        print("SECRET")
    return losses["/SECRET/a.wav"].sum()


def unused():
    return torch.ones(1) * len("SECRET")


loss = train(key="SECRET")
loss.backward(torch.tensor(1.0))
open(__file__ + ".missing", encoding="SECRET" and None)
'''
LIBRARY = "KEY = 'SECRET'\ndef scaled(x):\n    return (x * 0).sqrt()\n"


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    folder = tmp_path_factory.mktemp("SECRET folder")
    (folder / "script.py").write_text(SCRIPT, encoding="utf-8")
    (folder / "library.py").write_text(LIBRARY)
    return record_script([str(folder / "script.py")], ["--key", "SECRET"], Options())


def page_data(recording, folder, **options):
    (page,) = export(recording, folder, "html", **options).files
    return json.loads(re.search(r'application/json">(.*)</script>', page.read_text("utf-8"))[1])


@pytest.mark.parametrize("format", ["html", "svg", "dot"])
def test_no_file_holds_a_secret_or_a_path(recording, tmp_path, format):
    texts = [file.read_text("utf-8") for file in export(recording, tmp_path, format).files]
    assert not any("SECRET" in text or str(tmp_path.parent) in text for text in texts)
    assert any("a.wav" in text for text in texts)


def test_the_page_holds_the_statements_that_ran_an_operator_and_their_headers(recording, tmp_path):
    data = page_data(recording, tmp_path)
    rows = [
        text if text is not None else f"<{a}-{b}>" for a, b, text in data["sources"]["script.py"]
    ]
    assert "\n".join(rows) == textwrap.dedent("""\
        <1-7>
        …; w = torch.ones(3, requires_grad=True); …
        <9-9>
        table = {"…": "…", "…": lambda x: x.relu()}


        @torch.enable_grad()
        def train(key="…"):
        <15-15>
            for i in range(2):
                if i == 5: …
                elif i == 6:
        <19-19>
                else:
                    h = torch.einsum(
                        "i,i->i",

                        w, w,
                    )
            try:
                losses["…/a.wav"] = scaled(table["act"](h) * len("…/x.pt"))
        <28-29>
            return losses["…/a.wav"].sum()
        <31-36>
        loss = train(key="…")
        loss.backward(torch.tensor(1.0))
        <39-39>""")
    assert data["sources"]["library.py"] == [
        [1, 1, None], [2, 2, "def scaled(x):"], [3, 3, "    return (x * 0).sqrt()"],
    ]  # fmt: skip
    assert any(f["message"] == "FileNotFoundError" for f in data["findings"])


def test_full_source_is_the_files_as_they_are_under_short_names(recording, tmp_path):
    data = page_data(recording, tmp_path, source="full")
    assert any(f["message"].endswith(": '…/script.py.missing'") for f in data["findings"])
    sources = data["sources"]
    assert set(sources) == {"script.py", "library.py"}
    assert [text for _, _, text in sources["library.py"]] == LIBRARY.splitlines()
    with pytest.raises(ExportError, match="choose from operators, full"):
        export(recording, tmp_path, "html", source="all")


@pytest.mark.parametrize(
    ("source", "line", "column", "expected"),
    [
        ("a = 1; f(x)", 1, -1, {}),
        ("for x in y: f(x)", 1, -1, {1: "for x in y: …"}),
        ("a = '''1\n2'''; f(x)", 2, 6, {2: "…; f(x)"}),
        ("f(x); a = [1,\n2]", 1, 0, {1: "f(x); …"}),
        ("if lambda: 1: a = 2; f(x)", 1, 21, {1: "if lambda: 1: …; f(x)"}),
        (
            "match a:\n case 1: b\n case _:\n  f(x)",
            4,
            2,
            {1: "match a:", 3: " case _:", 4: "  f(x)"},
        ),
        ("f(x)\nb = (", 1, 0, {1: "f(x)"}),
        ("f(x)", 9, 0, {}),
    ],
)
def test_statements_are_told_apart(source, line, column, expected):
    site = Site("a.py", line, column=column)
    assert only_statements(source.split("\n"), [site], []) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("cannot open /srv/ann/x.pt: denied", "cannot open …/x.pt: denied"),
        ("in /Users/Ann Lee/My Big Data/x.pt, line 3", "in …/x.pt, line 3"),
        ("'/Users/Ann Lee' or '/home/ann.lee'", "'…' or '…'"),
        (r"C:\Users\ann\x.pt, 'D:\\ann\\y.pt', \\host\ann\z.pt", "…/x.pt, '…/y.pt', …/z.pt"),
        ("PATH=/a/b:/c/d file:///home/ann/x.pt", "PATH=…:… …/x.pt"),
        ("0/0, a / b, (a)/b, data/x.pt, '/', https://host/a/b, </b>", None),
    ],
)
def test_absolute_paths_go_and_other_slashes_stay(text, expected):
    assert without_paths(text) == (expected or text)


def test_files_of_one_name_stay_apart():
    files = ["/home/ann/a/net.py", "b/net.py", "/home/ann/train.py"]
    assert list(short_names(files).values()) == ["a/net.py", "b/net.py", "train.py"]


def test_what_the_script_computed_stays_out_of_names_and_messages(tmp_path):
    recording = record_source("""
        import torch
        key, weights = "".join(["SEC", "RET"]), {}
        weights[key] = torch.ones(2, requires_grad=True)
        weights["bias"] = torch.zeros(2, requires_grad=True)
        (weights[key] * weights["bias"].sqrt()).sum().backward()
        raise OSError(f"https://example.org/?token={key}")
    """)
    for source, is_shown in (("operators", False), ("full", True)):
        export(recording, tmp_path / source, format="html", source=source)
        page = (tmp_path / source / "index.html").read_text(encoding="utf-8")
        assert (page.count("SECRET") > 1) == ("SECRET" in page) == is_shown
        assert "OSError" in page and "weights['bias']" in page.replace("&#39;", "'")


def test_no_outer_folder_tells_two_files_apart():
    names = short_names(["/home/ann/pkg/model.py", "pkg/model.py"])
    assert len(set(names.values())) == 2 and "ann" not in str(names.values())
