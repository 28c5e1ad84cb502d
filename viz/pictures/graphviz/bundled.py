"""`dot` for machines that have none: `python bundled.py ENGINE FORMAT FILE...`.

It writes FILE.FORMAT beside each FILE, as `dot -O` does, with the Graphviz inside pygraphviz's
wheel. That holds the GIL and cannot be interrupted, so this runs as a process of its own.
"""

import sys


def main(engine: str, format: str, *files: str) -> None:
    import pygraphviz

    for file in files:
        graph = pygraphviz.AGraph(filename=file)
        graph.draw(f"{file}.{format}", format=format, prog=engine)
        graph.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
