"""A script that turns DOT on stdin into SVG on stdout, with the Graphviz that pygraphviz bundles."""

import sys

if __name__ == "__main__":
    import pygraphviz

    graph = pygraphviz.AGraph(string=sys.stdin.buffer.read().decode())
    sys.stdout.buffer.write(graph.draw(format="svg", prog="dot"))
