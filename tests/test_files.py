import os
import stat
import subprocess
import sys
from pathlib import Path

import pytest

import tenzr_lab as tz

FIXTURE = Path(__file__).parent / "fixtures" / "report-1.json"
# Past the limit on a file's size, a write fails as it does on a full disk.
FULL_DISK = """
import errno, os, resource, sys
import jax.numpy as jnp, tenzr_lab as tz

report, graph = tz.load(sys.argv[1]), tz.explore(jnp.sin, jnp.ones(2), no_time=True).graph()
os.environ["TENZR_UPDATE_BASELINES"] = "1"
resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
for name, write in {
    "report.json": report.save,
    "report.html": report.save,
    "baseline.json": lambda path: tz.expect(report, baseline=path),
    "graph.dot": graph.export,
    "new.json": report.save,
}.items():
    try:
        write(name)
    except OSError as error:
        print(errno.errorcode[error.errno], error.filename)
"""


@pytest.mark.slow
def test_a_save_that_fails_leaves_the_earlier_file(tmp_path, request):
    earlier = {name: f"the earlier {name}" for name in ("report.json", "report.html", "baseline.json", "graph.dot")}
    for name, text in earlier.items():
        (tmp_path / name).write_text(text)
    done = subprocess.run(
        [sys.executable, "-B", "-c", FULL_DISK, FIXTURE],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": str(request.config.rootpath)},
        capture_output=True,
        encoding="utf-8",
        check=False,
    )
    assert done.stdout.splitlines() == [f"EFBIG {name}" for name in (*earlier, "new.json")], done.stderr
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == earlier


@pytest.mark.parametrize("name", ["report.json", "report.html", "é" * 120 + ".json"], ids=["JSON", "HTML", "long name"])
def test_a_missing_folder_is_made(tmp_path, name):
    tz.load(FIXTURE).save(path := tmp_path / "runs" / "today" / name)
    (plain := tmp_path / "plain").touch()
    assert list(path.parent.iterdir()) == [path] and path.stat().st_mode == plain.stat().st_mode


@pytest.mark.parametrize("mode", [0o600, 0o666])
def test_a_link_and_a_mode_stay(tmp_path, mode):
    (real := tmp_path / "real.json").write_text("earlier")
    real.chmod(mode)
    (link := tmp_path / "link.json").symlink_to("real.json")
    tz.load(FIXTURE).save(link)
    assert link.is_symlink() and stat.S_IMODE(real.stat().st_mode) == mode
    assert str(tz.load(real)) == str(tz.load(FIXTURE))


def test_a_pipe_and_a_folder_are_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with subprocess.Popen(["wc", "-c", pipe], stdout=subprocess.PIPE) as reader:
        try:
            tz.load(FIXTURE).save(pipe)
            assert pipe.is_fifo() and int(reader.communicate()[0].split()[0]) > 1000
        finally:
            reader.kill()
    with pytest.raises(IsADirectoryError):
        tz.load(FIXTURE).save(tmp_path)
