"""Seeded fuzzing of the parsers that this project wrote. TENZR_FUZZ multiplies the number of cases."""

import collections
import hashlib
import os
import random

import jax
import jax.numpy as jnp
import pytest
from IPython.core.error import UsageError

import tenzr_lab as tz
from tenzr_lab.analysis.explorer import fusion, graph
from tenzr_lab.analysis.stages import hlo, listing
from tenzr_lab.cache import disk
from tenzr_lab.notebook import flags
from tenzr_lab.pipeline import grid
from tenzr_lab.program.sites import Locator

SCALE = int(os.environ.get("TENZR_FUZZ", 1))
PIECES = [*"[](),=.-+*/'\"\\#%{}: \n\0", "..", "**", "//", "n", "f32", "0", "-1", "1e999", "9" * 30, "9" * 5000, "²", "٣", "\ud800", "nan", "None"]  # fmt: skip


def mutants(seeds, count, pieces=PIECES):
    generator = random.Random(0)
    for _ in range(count * SCALE):
        text = generator.choice(seeds)
        for _ in range(generator.randint(1, 4)):
            start, other = generator.randrange(len(text) + 1), generator.choice(seeds)
            borrowed = other[generator.randrange(len(other)) :][: generator.randint(1, 20)]
            text = (
                text[:start]
                + generator.choice([text[:0], borrowed, generator.choice(pieces)])
                + text[start + generator.choice([0, 1, 5]) :]
            )
        yield text


def outcomes(parse, texts, errors):
    """How many were read, and how many refused. Any other error fails the test."""
    counts = [0, 0]
    for text in texts:
        try:
            parse(text)
            counts[0] += 1
        except errors as error:
            assert str(error), text
            counts[1] += 1
        except Exception as error:
            raise AssertionError(ascii(text)[:500]) from error
    return counts


def test_the_magic_line():
    seeds = [
        "-q -o r --name 'a b' --show program,hlo --only y z --max-ops 10 --budget 1.5s",
        "--sweep n=16..1024 --sweep d=f32, bf16 --input x=f32[n, 2*n] --time",
        "--compiler xla --option a=true --option b=1 --eager --no-time # a comment",
    ]
    assert min(outcomes(flags.parse, mutants(seeds, 3000, [*PIECES, *flags.FLAGS]), UsageError)) > 100


def test_axes_and_shapes():
    errors = (ValueError, tz.TenzrError)
    seeds = ["n=16,128", "n=1..1024", "n=0.5,1e3,-2", "d=f32,bf16", "mode='a',None,True"]
    assert min(outcomes(lambda text: grid.grid([grid.parse_axis(text)]), mutants(seeds, 3000), errors)) > 100
    seeds = ["x=f32[n,64]", "x=[n,2*n]", "x=d[n,3]", "x=i32[]"]

    def resolve(text):
        shape, _ = grid.parse_input(text).resolve(
            collections.defaultdict(lambda: 4, d=jnp.float16), jnp.dtype("float32")
        )
        assert all(type(size) is int and size >= 0 for size in shape)

    assert min(outcomes(resolve, mutants(seeds, 3000), errors)) > 100


def test_the_hlo_reader_and_all_that_uses_it_take_any_text():
    report = tz.explore(
        lambda v: jax.lax.scan(lambda c, row: (c + row.sum(), jnp.sort(row)), 0.0, v), jnp.ones((9, 3)), no_time=True
    )
    program, locator = report.program, Locator(report.executable.sites, report.program.ops)
    counts = set()

    def read(text):
        module = hlo.parse(text)
        counts.add(module.kernel_count)
        listing.of_hlo(module, program, locator)
        fusion.kernels(module, locator)
        graph._of_hlo(module, program, locator)

    assert outcomes(read, mutants([report.hlo], 300), ()) == [300 * SCALE, 0]
    assert len(counts) > 1


@pytest.mark.parametrize("with_a_right_checksum", [False, True])
def test_the_disk_format(with_a_right_checksum):
    whole = disk.encode({"name": "n", "sites": [[1, "a"]]}, [b"text", b"", b"\xff" * 20])

    def decode(data):
        if with_a_right_checksum:
            data = data[:12] + hashlib.sha256(data[44:]).digest() + data[44:]
        header, blobs = disk.decode(data)
        assert isinstance(header, dict) and all(isinstance(blob, bytes) for blob in blobs)
        assert with_a_right_checksum or data == whole

    pieces = [b"\0", b"\xff" * 8, b"[" * 2000, b"\x01"]
    assert outcomes(decode, mutants([whole], 3000, pieces), disk.Damaged)[1] > 1000
