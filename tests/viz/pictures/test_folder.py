import pytest

from gradwalk.viz import export
from gradwalk.viz.pictures import ExportError
from support import record_case
from support.pictures import names


def export_two(folder, format="dot"):
    drag = record_case("scan_particle_drag")
    return export(drag, folder, format, views=["backward"], iterations="0,1")


@pytest.mark.parametrize("format", ["svg", "png", "pdf", "dot", "html"])
def test_an_export_replaces_its_own_files_until_they_are_edited(tmp_path, format):
    files = export_two(tmp_path, format).files
    assert export_two(tmp_path, format).files == files
    assert len(names(tmp_path)) == len(files)
    edited = b" " + files[-1].read_bytes()
    files[-1].write_bytes(edited)
    with pytest.raises(ExportError, match="will not overwrite"):
        export_two(tmp_path, format)
    assert files[-1].read_bytes() == edited


@pytest.mark.parametrize("kind", ["file", "link", "folder"])
def test_nothing_is_written_if_something_else_is_in_the_way(tmp_path, kind):
    path = tmp_path / "scan-L16" / "backward-001.dot"
    path.parent.mkdir()
    {"file": path.touch, "link": lambda: path.symlink_to("elsewhere"), "folder": path.mkdir}[kind]()
    with pytest.raises(ExportError, match=r"backward-001\.dot"):
        export_two(tmp_path)
    assert list(path.parent.iterdir()) == [path]


def test_other_files_stay_and_earlier_pictures_are_counted(tmp_path):
    export(record_case("scan_particle_drag"), tmp_path, "dot", views=["backward"])
    (tmp_path / "scan-L16" / "notes.dot").write_text("mine")
    before = names(tmp_path)
    (note,) = export_two(tmp_path).notes
    assert note.startswith("left 3 pictures of an earlier export")
    assert names(tmp_path) == before


@pytest.mark.parametrize(("file", "folder"), [("out", "out/inner"), ("scan-L16", ".")])
def test_a_folder_that_cannot_be_made_is_named(tmp_path, file, folder):
    (tmp_path / file).write_text("mine")
    with pytest.raises(ExportError, match=f"cannot write to .*{file}"):
        export_two(tmp_path / folder)
