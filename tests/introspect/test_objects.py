import numpy as np
import pytest

from tenzr_lab.introspect import names, objects, reachable


def paths(value, **options):
    found = objects.walk([("v", value)], lambda path, item: objects.children(item, path, scalars=True), **options)
    return " ".join(path for path, _ in found)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "v v[0] v[1] v[0][0]"),
        ({"depth_first": True}, "v v[0] v[0][0] v[1]"),
        ({"expand_again": True}, "v v[0] v[1] v[0][0] v[1][0]"),
        ({"max_depth": 1}, "v v[0] v[1]"),
        ({"max_objects": 1}, "v v[0] v[1]"),
    ],
)
def test_the_order_and_the_bounds_of_a_walk(options, expected):
    shared = [1]
    assert paths([shared, shared], **options) == expected


def test_a_cycle_ends_and_depth_needs_no_recursion():
    cycle = []
    cycle.append(cycle)
    assert paths(cycle) == "v v[0]"
    deep = []
    for _ in range(2000):
        deep = [deep]
    assert len(paths(deep, depth_first=True).split()) == 2001


def test_no_code_of_the_users_runs():
    calls = []

    class Model:
        __slots__ = ("__dict__", "empty", "w")
        size = property(lambda self: calls.append("property"))

        def __getattribute__(self, name):
            calls.append(name)

    class Table(dict):
        items = __iter__ = __repr__ = lambda self: calls.append("dict")

    model, w, b = Model(), np.ones(1), np.ones(1)
    model.w, model.table = w, Table(b=b)
    known = names.Names().learn([("model", model)])
    assert (known.of(w), known.of(b), calls) == ("model.w", "model.table['b']", [])


def test_an_attribute_is_no_read_of_the_global_of_that_name():
    namespace = {}
    exec("n = k = 1\ndef inner(o):\n    return o.n * k\ndef outer(o):\n    return inner(o)", namespace)
    assert reachable.variables_read(namespace["outer"], namespace, {"n", "k"}) == {"k"}
