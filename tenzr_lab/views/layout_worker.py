"""A script that turns DOT graphs on stdin, separated by NUL, into SVG, with the Graphviz that pygraphviz bundles."""

import sys

if __name__ == "__main__":
    import pygraphviz

    for source in sys.stdin.buffer.read().decode().split("\0"):
        sys.stdout.buffer.write(pygraphviz.AGraph(string=source).draw(format="svg", prog="dot"))
