"""The memory that is free."""

import math

import pytest

from tenzr_lab import limits

V1_STAT = "cache 900\nactive_file 1\ntotal_active_file 100\ntotal_inactive_file 200\n"
V2_STAT = "anon 500\nfile 400\nshmem 100\nactive_file 100\ninactive_file 200\n"


@pytest.mark.parametrize(
    ("groups", "files", "free"),
    [
        ("0::/", {"memory.max": 1000, "memory.current": 900, "memory.stat": V2_STAT}, 400),
        ("0::/", {"memory.max": "max", "memory.current": 900}, math.inf),
        (
            "0::/job/step",
            {"job/memory.max": 950, "job/memory.current": 900}
            | {"job/step/memory.max": 1000, "job/step/memory.current": 500},
            50,
        ),
        (
            "5:cpu:/other\n4:memory:/docker/unmounted\n0::/",
            {"memory/memory.limit_in_bytes": 1000, "memory/memory.usage_in_bytes": 900, "memory/memory.stat": V1_STAT},
            400,
        ),
        (None, {}, math.inf),
    ],
)
def test_free_memory_is_within_the_containers_limit(tmp_path, monkeypatch, groups, files, free):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | ({"proc/self/cgroup": groups} if groups else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert limits.free_in_container(tmp_path) == free
    monkeypatch.setattr(limits, "free_in_container", lambda: 7)
    assert limits.available_memory("cpu") == 7
