import os
import random
import signal
import subprocess
import sys
import warnings
from pathlib import Path

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import pytest

import tenzr_lab as tz
from tenzr_lab.cache import disk
from tenzr_lab.cache.cache import remove_files
from tenzr_lab.compat.describe import describe
from tenzr_lab.program.ir import digest

pytestmark = pytest.mark.skipif(os.name != "posix", reason="permissions and signals")
X = jnp.arange(3.0)


def run(folder, n=1, **options):
    """Compile and check a program with a new cache, as after a restart. Returns the cache and its warnings."""
    cache = tz.Cache(directory=folder, **options)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for number in n if isinstance(n, range) else [n]:
            (result,) = tz.compile(tz.trace(lambda v, number=number: v + number, X), cache=cache)(X)
            assert result[0] == number
    return cache, [str(warning.message) for warning in caught]


def python(source, folder, **variables):
    env = {**os.environ, "TENZR_CACHE_DIR": str(folder), **variables}
    return subprocess.run([sys.executable, "-c", source], env=env, capture_output=True, text=True, timeout=300)


RESTART = """
import jax, jax.numpy as jnp, numpy as np, tenzr_lab as tz
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
jax.config.update('jax_num_cpu_devices', 2)
a, big = np.array([[3.0, 1], [1, 2]], 'f'), np.arange(900, dtype='f')
split = jax.device_put(a, NamedSharding(Mesh(np.array(jax.devices('cpu')), 'i'), P('i')))
key, spent = jax.random.key(0), jax.device_put(a)
lowered = []
jax.monitoring.register_event_duration_secs_listener(lambda event, *_, **k: 'mlir' in event and lowered.append(k))
results = [
    tz.jit(jnp.linalg.inv)(a),
    tz.jit(jnp.sort)(a),
    tz.jit(lambda v, s: (big * v[0, 0] * s)[5])(a, 2.0),
    tz.jit(lambda v: v @ v)(split),
    tz.jit(lambda v: v + 1, donate_argnums=0)(spent),
    tz.jit(lambda k: jax.random.split(k)[0])(key),
]
stats = tz.get_cache().stats()
print(stats.hits, stats.compiles, len(lowered))
results[-1] = jax.random.key_data(results[-1])
print([(np.asarray(r).tolist(), str(r.sharding), r.committed, r.weak_type) for r in results], spent.is_deleted())
"""


@pytest.mark.slow
def test_a_restart_hits_without_lowering(tmp_path):
    first, second = (python(RESTART, tmp_path / "new" / "cache") for _ in range(2))
    assert (first.returncode, second.returncode) == (0, 0), first.stderr + second.stderr
    assert [done.stdout.splitlines()[0] for done in (first, second)] == ["0 6 6", "6 0 0"]
    assert second.stdout.splitlines()[1] == first.stdout.splitlines()[1]
    assert (tmp_path / "new" / "cache").stat().st_mode & 0o777 == 0o700


def test_a_report_from_disk_is_whole(nb, cache, tmp_path, monkeypatch):
    monkeypatch.setenv("TENZR_CACHE_DIR", str(tmp_path))
    first = nb.tenzr("y = jnp.tanh(x) * 2")
    cache.clear()
    second = nb.tenzr("y = jnp.tanh(x) * 2")
    assert (second.lookup.hit, second.lookup.level, second.agrees) == (True, "disk", True)
    assert second.stablehlo == first.stablehlo
    assert str(second).partition("2 ops")[2] == str(first).partition("2 ops")[2] != ""
    (tmp_path / "mine.txt").write_text("not the cache's")
    nb.run("%tenzr clear --disk")
    assert [path.name for path in tmp_path.iterdir()] == ["mine.txt"]


def test_a_program_that_shared_an_executable_is_on_disk_too(tmp_path):
    from jax.ad_checkpoint import checkpoint_name

    cache, twin = run(tmp_path)[0], tz.trace(lambda v: checkpoint_name(v, "a") + 1, X)
    tz.compile(twin, cache=cache)
    restarted = tz.Cache(directory=tmp_path)
    tz.compile(twin, cache=restarted)
    assert (cache.events().level.iloc[-1], restarted.events().level[0]) == ("stablehlo", "disk")


@pytest.mark.parametrize("fn", [lambda v: jax.pure_callback(np.sin, v, v), lambda v: jax.debug.print("") or v])
def test_callbacks_stay_in_memory_and_the_entry_says_why(tmp_path, fn):
    cache = tz.Cache(directory=tmp_path)
    tz.compile(tz.trace(fn, X), cache=cache)
    assert "callback" in cache.entries().disk[0]
    assert list(tmp_path.iterdir()) == []


def flip(path):
    data = bytearray(path.read_bytes())
    data[-100] ^= 1
    path.write_bytes(data)


def swap(path):
    run(path.parent / "other", 2)
    next((path.parent / "other").iterdir()).replace(path)


def unloadable(path):
    header, blobs = disk.decode(path.read_bytes())
    path.write_bytes(disk.encode({**header, "executable": {}}, blobs))


DAMAGE = {
    "flipped": flip,
    "cut": lambda path: path.write_bytes(path.read_bytes()[:-9]),
    "empty": lambda path: path.write_bytes(b""),
    "foreign": lambda path: path.write_text("a file of someone else's, long enough to have a header" * 3),
    "newer": lambda path: path.write_bytes(path.read_bytes().replace(b"\n\x01", b"\n\x02", 1)),
    "another program's": swap,
    "unloadable": unloadable,
    "writable by others": lambda path: path.chmod(0o666),
    "a pipe": lambda path: (path.unlink(), os.mkfifo(path)),
}


@pytest.mark.parametrize("name", DAMAGE)
def test_a_bad_file_costs_a_recompile_and_one_warning(tmp_path, name):
    run(tmp_path)
    DAMAGE[name](next(tmp_path.iterdir()))
    cache, said = run(tmp_path)
    assert (cache.stats().compiles, len(said)) == (1, 1)
    cache, said = run(tmp_path)
    assert (cache.stats().compiles, said) == (0, [])


def test_a_folder_that_others_can_write_to_is_refused(tmp_path):
    run(tmp_path, 0)
    tmp_path.chmod(0o777)
    cache, said = run(tmp_path, range(2))
    assert (cache.stats().compiles, len(said), len(list(tmp_path.iterdir()))) == (2, 1, 1)
    assert "chmod 700" in said[0]


def test_a_file_in_the_folders_place(tmp_path):
    (tmp_path / "file").write_text("kept")
    assert len(run(tmp_path / "file", range(2))[1]) == 1
    assert (tmp_path / "file").read_text() == "kept"


WRITER = """
import resource, signal, jax, numpy as np, tenzr_lab as tz
signal.signal(signal.SIGXFSZ, signal.%s)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
print([tz.jit(lambda v: v + n)(np.arange(3.0)).tolist()[0] for n in (1, 2)])
"""


@pytest.mark.slow
def test_a_disk_that_takes_no_more_bytes(tmp_path):
    done = python(WRITER % "SIG_IGN", tmp_path, PYTHONDONTWRITEBYTECODE="1")
    assert (done.stdout, done.stderr.count("could not write")) == ("[1.0, 2.0]\n", 1)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_a_writer_killed_mid_write_leaves_a_usable_cache(tmp_path):
    assert python(WRITER % "SIG_DFL", tmp_path, PYTHONDONTWRITEBYTECODE="1").returncode == -signal.SIGXFSZ
    (left,) = tmp_path.iterdir()
    assert left.stat().st_size == 1000
    os.utime(left, (0, 0))
    assert run(tmp_path)[1] == []
    assert run(tmp_path)[0].stats().compiles == 0
    assert not left.exists()


@pytest.mark.slow
def test_several_processes_share_a_small_folder(tmp_path):
    source = (
        "import numpy as np, tenzr_lab as tz\n"
        "for n in [*range(12)] * 3:\n"
        "    assert tz.jit(lambda v: v + n, cache=tz.Cache(max_bytes=40_000))(np.zeros(2))[0] == n\n"
    )
    env = {**os.environ, "TENZR_CACHE_DIR": str(tmp_path)}
    children = [
        subprocess.Popen([sys.executable, "-W", "error::RuntimeWarning", "-c", source], env=env) for _ in range(2)
    ]
    assert [child.wait(300) for child in children] == [0, 0]


def test_the_folder_is_bounded_and_keeps_what_was_used_last(tmp_path):
    run(tmp_path, range(1, 4))
    bound = sum(path.stat().st_size for path in tmp_path.iterdir()) + 500
    for age, path in enumerate(sorted(tmp_path.iterdir(), key=os.path.getmtime)):
        os.utime(path, (age, age))
    run(tmp_path, 1)
    run(tmp_path, 4, max_bytes=bound)
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= bound
    assert [run(tmp_path, n)[0].stats().compiles for n in (1, 3, 4, 2)] == [0, 0, 0, 1]


@pytest.mark.slow
def test_other_xla_flags_miss(tmp_path):
    source = "import tenzr_lab as tz\ntz.jit(abs)(1.0)\nprint(tz.get_cache().stats().compiles)"
    outputs = [python(source, tmp_path, XLA_FLAGS=flags).stdout for flags in ("", "--xla_cpu_enable_fast_math=true")]
    assert outputs == ["1\n", "1\n"]


def test_version_1_of_the_format_stays_readable():
    stored = bytes.fromhex(
        "54454e5a5258430a01000000e1e373b5af7110dd411313b9c5d65c4ba7ec8d838db8f743590a5d3e13aa1c7708000000000000007b2261223a20317d0400000000000000636f64650000000000000000"
    )
    assert disk.decode(stored) == ({"a": 1}, [b"code", b""])


def test_any_change_to_a_file_is_detected():
    rng, data = random.Random(0), disk.encode({"a": [1, 2]}, [bytes(range(60)), b"x"])
    for _ in range(2000):
        start = rng.randrange(len(data))
        changed = data[:start] + rng.randbytes(rng.randrange(3)) + data[start + rng.choice([0, 1, 2, 999]) :]
        if changed != data:
            with pytest.raises(disk.Damaged):
                disk.decode(changed)


def test_keys_stay_as_they_were_stored():
    """A changed key would orphan every file that a release wrote. Another JAX version misses anyway."""
    described = describe({"a": (1, -0.0, None, np.dtype("int8"), np.arange(2, dtype="<i4"))})
    assert digest(described).startswith("fb4c1f701e439a68")
    key = tz.trace(lambda v: jax.nn.relu(v @ v + 0.5), jax.ShapeDtypeStruct((2, 2), "float32")).key
    assert key.startswith({"0.10.2": "a64fb39955bdf602", "0.12.1": "d8fa979bb6d286e7"}.get(jax.__version__, ""))


@pytest.mark.parametrize(("factor", "level"), [(2, "disk"), (3, None)])
def test_tz_jit_loads_a_file_only_under_its_key(tmp_path, factor, level):
    def call(factor):
        cache = tz.Cache(directory=tmp_path)
        return tz.jit(lambda v: v * factor, cache=cache)(jnp.ones(2)).tolist(), cache.events().level[0]

    call(2)
    assert call(factor) == ([factor] * 2, level)


def test_a_program_that_no_other_process_could_find_leaves_no_files(tmp_path):
    mine = jax.extend.core.Primitive("mine")
    mine.def_abstract_eval(lambda aval: aval)
    jax.interpreters.mlir.register_lowering(mine, lambda _, operand: [operand])
    cache = tz.Cache(directory=tmp_path)
    for _ in range(3):
        tz.compile(tz.trace(jax.jit(lambda v: mine.bind(v) * 2), jnp.ones(2)), cache=cache)
    assert (cache.stats().compiles, list(tmp_path.iterdir())) == (1, [])
    assert "no other process" in cache.entries().disk[0]


@pytest.mark.parametrize("problem", ["deleted working folder", "a file in its place"])
def test_an_unusable_folder_raises_nowhere_even_if_warnings_are_errors(nb, tmp_path, monkeypatch, problem):
    (work := tmp_path / "work").mkdir()
    monkeypatch.chdir(work)
    if problem == "deleted working folder":
        work.rmdir()
    else:
        (work / problem).touch()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("error")
        assert tz.jit(lambda v: v + 1, cache=tz.Cache(directory=problem))(X)[0] == 1
        monkeypatch.setenv("TENZR_CACHE_DIR", problem)
        assert tz.jit(lambda v: v + 2, cache=tz.Cache())(X)[0] == 2
        report = nb.tenzr("y = x + 3")
    assert report.agrees and "failed" not in {note.kind for note in report.notes}
    assert ["is not using" in str(warning.message) for warning in caught] == [True] * 3


def test_files_that_cannot_be_removed_are_reported(tmp_path, monkeypatch):
    cache, _ = run(tmp_path, range(1, 4))
    stuck, unlink = min(tmp_path.iterdir(), key=os.path.getmtime), Path.unlink

    def refuse(path, **options):  # Permissions would not stop the superuser.
        if path == stuck:
            raise PermissionError(13, "Permission denied")
        unlink(path, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "unlink", refuse)
        assert remove_files(cache) == f"could not remove 1 file in {tmp_path}: Permission denied"
        with pytest.warns(RuntimeWarning, match="could not remove 1 file"):
            cache.clear(disk=True)
    assert list(tmp_path.iterdir()) == [stuck]
    tmp_path.chmod(0o777)
    assert "others can write to it" in remove_files(cache)
    tmp_path.chmod(0o700)
    assert (remove_files(cache), list(tmp_path.iterdir())) == (None, [])
