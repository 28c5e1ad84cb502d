"""Reads back what an exported SVG shows."""

from xml.etree import ElementTree

SVG = "{http://www.w3.org/2000/svg}"


def groups(path, kind):
    """The nodes or the edges, by Graphviz's name for them."""
    found = ElementTree.parse(path).iter(f"{SVG}g")
    return [(g.findtext(f"{SVG}title"), g) for g in found if kind in g.get("class", "").split()]


def lines(element):
    return [text.text.replace("\xa0", " ") for text in element.iter(f"{SVG}text") if text.text]


def texts(path):
    return lines(ElementTree.parse(path))


def card(path, title):
    """The other lines of the one card that has this title."""
    (found,) = [lines(node) for _, node in groups(path, "node") if lines(node)[:1] == [title]]
    return found[1:]


def wires(path):
    """The path element of each wire between two cards."""
    edges = groups(path, "edge")
    return [(name, edge.find(f"{SVG}path")) for name, edge in edges if not name.startswith("x")]


def names(folder):
    return sorted(p.relative_to(folder).as_posix() for p in folder.rglob("*") if p.is_file())
