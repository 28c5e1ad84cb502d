"""The table of patches is complete and true, and PyTorch is left as it was."""

import re
import sys
from pathlib import Path

import pytest
import torch

from gradwalk import tracer
from gradwalk.tracer.patches import Patch


def attributes():
    """Of all of PyTorch's modules and their classes, by owner and name."""
    modules = [m for name, m in list(sys.modules.items()) if name.partition(".")[0] == "torch"]
    classes = [item for m in modules for item in vars(m).values() if issubclass(type(item), type)]
    classes = [cls for cls in classes if str(cls.__module__).startswith("torch")]
    owners = {id(owner): owner for owner in (*modules, *classes)}
    return {(key, name): item for key, o in owners.items() for name, item in vars(o).items()}


def changed(before, after):
    return {key for key in before | after if before.get(key) is not after.get(key)}


def test_a_recording_changes_only_what_the_table_lists_and_only_while_it_runs():
    def recorded():
        x, seen = torch.ones(1, requires_grad=True), []
        x.register_hook(lambda _: seen.append(attributes()))
        with tracer.record():
            torch.compile(torch.sin, backend="eager")(x).backward()
        return seen[0]

    listed = {(id(owner), name) for patch in Patch for owner, name in patch.targets()}
    recorded()  # PyTorch sets some things up on their first use.
    listed |= {(id(scaler), "scale") for scaler in torch.amp.GradScaler.__subclasses__()}
    before = attributes()
    during = recorded()
    after = attributes()

    def code_in(keys):  # PyTorch keeps counters and settings in its modules too.
        return {key for key in keys if not isinstance(during.get(key), int | str | None)}

    patched = code_in(changed(before, during))
    assert len(patched & listed) > 30
    assert {name for _, name in patched - listed} == {
        "_gradwalk_original", "_gradwalk_stand_in", "_stance",
    }  # fmt: skip
    assert not code_in(changed(before, after))


@pytest.mark.parametrize("patch", Patch, ids=lambda patch: patch.name)
def test_the_wrapper_is_where_the_table_says(patch):
    file, name = patch.wrapper.split(":")
    sources = [path.read_text() for path in Path(tracer.__file__).parent.rglob(f"{file}.py")]
    assert any(re.search(rf"\b{name}\b", source) for source in sources)
