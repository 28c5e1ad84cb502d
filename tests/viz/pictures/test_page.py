"""The HTML page, driven in a real browser."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest

from gradwalk.viz import export
from support import record_case, record_source

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
needs_browser = pytest.mark.skipif(not CHROMIUM, reason="chromium is not on the PATH")

WATCH = """<script>
const problems = [];
addEventListener("error", (event) => problems.push(event.message));
addEventListener("securitypolicyviolation", (event) => problems.push(event.blockedURI));
</script>"""
DRIVER = r"""<script>
const one = (query) => document.querySelector(query);
const all = (query) => [...document.querySelectorAll(query)];
const texts = (query) => all(query).map((element) => element.textContent);
const title = () => one('#picture text[font-size^="20"]').textContent;
const fire = (element, event) => element.dispatchEvent(event);
const seen = { problems };
STEPS
document.body.dataset.seen = JSON.stringify(seen);
</script>"""


def drive(recording, folder, steps, **options):
    """Runs `steps` in a lone copy of the page, and returns what they put into `seen`."""
    (page,) = export(recording, folder / "out", "html", **options).files
    text = page.read_text(encoding="utf-8").replace("</head>", WATCH + "</head>")
    copy = folder / "copy.html"
    copy.write_text(text.replace("</body>", DRIVER.replace("STEPS", steps) + "</body>"), "utf-8")
    flags = [
        "--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync",
        "--disable-background-networking", "--disable-component-update", "--window-size=1400,900",
        f"--user-data-dir={folder / 'profile'}",
    ]  # fmt: skip
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags.append("--no-sandbox")
    command = [CHROMIUM, *flags, "--dump-dom", copy.as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=180, check=True).stdout
    seen = json.loads(html.unescape(re.search(r'data-seen="([^"]*)"', dom)[1]))
    assert seen.pop("problems") == []
    return seen


def test_the_page_refers_to_nothing_outside(tmp_path):
    (page,) = export(record_case("scan_particle_drag"), tmp_path, "html").files
    text = page.read_text(encoding="utf-8")
    assert not re.search(r"\b(src|href)=|url\(|@import", text)
    assert set(re.findall(r"https?://([^/]+)", text)) == {"www.w3.org"}


@needs_browser
def test_the_page_opens_at_the_finding_and_its_controls_work(tmp_path):
    steps = """
        seen.opened = [title(), texts("#source .faulty"), texts(".finding b")[0]];
        seen.faults = all("#timeline .fault").length;
        one("#slider").value = 4;
        fire(one("#slider"), new Event("input"));
        seen.slid = [title(), texts("#picture text").includes("1.5"), texts(".faulty")];
        fire(document, new KeyboardEvent("keydown", { key: "[" }));
        seen.key = title();
        const chart = one("#timeline svg");
        fire(chart, new MouseEvent("click", { clientX: chart.getBoundingClientRect().left + 60 }));
        seen.timeline = title();
        fire(one("#picture .line-13"), new MouseEvent("click", { bubbles: true }));
        seen.card = texts("#source .chosen");
        all("#views button").find((button) => button.textContent === "overview").click();
        seen.view = [title(), one("#stepper").hidden];
        one("#folder").value = "the run";
        fire(one("#folder"), new Event("change"));
        seen.folder = title();
        one(".finding button").click();
        seen.finding = title();
    """
    assert drive(record_case("scan_particle_drag"), tmp_path, steps) == {
        "opened": [
            "Backward of iteration 2",
            ["    speed = torch.sqrt((velocity * velocity).sum())"],
            "error: nonfinite",
        ],
        "faults": 2,
        "slid": ["Backward of iteration 4", True, []],
        "key": "Backward of iteration 3",
        "timeline": "Backward of iteration 0",
        "card": ["    return velocity, drag * speed**3"],
        "view": ["Overview of the scan", True],
        "folder": "Backward of the run",
        "finding": "Backward of iteration 2",
    }


@needs_browser
def test_the_users_text_stays_text(tmp_path):
    name = "</script><i>'$x&amp;"
    script = f"""
        import torch
        model = torch.nn.ModuleDict({{"{name}": torch.nn.Linear(1, 1)}})
        model["{name}"](torch.ones(1)).sum().backward()
        raise ValueError("{name}<!--")
    """
    steps = """
        seen.elements = all("i").length;
        all("#views button").find((button) => button.textContent === "backward").click();
        seen.texts = ["#picture", "#source", "#findings"].map((query) => one(query).textContent);
    """
    seen = drive(record_source(script), tmp_path, steps, source="full")
    assert seen["elements"] == 0
    assert all(name in text for text in seen["texts"])
