import signal
import sys
import time
import weakref

import jax.numpy as jnp
import pytest

import tenzr_lab as tz


@pytest.fixture(autouse=True)
def default_handler():
    """A shell starts background jobs with Ctrl-C ignored."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


def drop_an_array(then):
    array = jnp.ones(3) + 1
    reference = weakref.ref(array, lambda _: then())
    del array
    assert reference() is None


@pytest.mark.parametrize("seconds_left", [0, 60])
def test_ctrl_c_in_a_callback_still_stops_the_code(seconds_left):
    hook = sys.unraisablehook
    with pytest.raises(KeyboardInterrupt), tz.record():
        drop_an_array(lambda: signal.raise_signal(signal.SIGINT))
        time.sleep(seconds_left)
        assert not seconds_left
    assert sys.unraisablehook is hook


def test_other_errors_in_callbacks_are_reported_as_usual(monkeypatch):
    seen = []
    monkeypatch.setattr(sys, "unraisablehook", lambda unraisable: seen.append(unraisable.exc_type))
    with tz.record(no_time=True):
        drop_an_array(lambda: 1 / 0)
    assert seen == [ZeroDivisionError]
