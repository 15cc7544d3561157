import numpy as np
import pytest
from support.kernels import examples, rbf

import ntkbatch as nb
from ntkbatch._runtime import memory


@pytest.mark.parametrize(
    ("amount", "count"),
    [
        ("2GiB", 2**31),
        ("500 mb", 5 * 10**8),
        (" 1.5 KiB ", 1536),
        ("64Mi", 2**26),
        ("8G", 8 * 10**9),
        ("1e6", 10**6),
        ("100 bytes", 100),
        (1e9, 10**9),
        (np.int64(4096), 4096),
    ],
)
def test_amounts_of_memory(amount, count):
    assert memory.parse_bytes(amount) == count


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"memory_limit": "lots"}, "2GiB"),
        ({"memory_limit": "1,5GB"}, "2GiB"),
        ({"memory_limit": 0.5}, "positive number of bytes"),
        ({"memory_limit": float("nan")}, "positive number of bytes"),
        ({"memory_limit": True}, "2GiB"),
        ({"batch_size": -1}, "at least 0"),
        ({"batch_size": 2.5}, "integer"),
        ({"device_count": 99}, "this process has"),
        ({"strategy": "jit-of-bach"}, "Did you mean 'jit-of-batch'"),
        ({"store_on_device": "no"}, "True or False"),
        ({"progress": "loud"}, "auto"),
        ({"mesh": 2}, "jax.sharding.Mesh"),
        ({"out": 3}, "path"),
        ({"out": "k.zarr", "strategy": "whole"}, "jit-before-batch"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        nb.batch(rbf, **options)(examples(2, 2), None)


def test_a_strategy_may_be_spelt_loosely():
    batched = nb.batch(rbf, device_count=0, strategy="JIT_before_batch")
    assert batched.plan(examples(2, 2), None).strategy == "jit-before-batch"


@pytest.mark.parametrize(
    ("line", "folder", "names"),
    [
        ("0::/job/step", "job", ("memory.max", "memory.current", "inactive_file")),
        (
            "4:cpu,memory:/job/step",
            "memory/job",
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
        ),
    ],
)
def test_free_memory_respects_a_control_group(monkeypatch, tmp_path, line, folder, names):
    (tmp_path / "own").write_text(line)
    (tmp_path / folder).mkdir(parents=True)
    for name, text in ((names[0], "5000"), (names[1], "3000"), ("memory.stat", f"{names[2]} 500")):
        (tmp_path / folder / name).write_text(text)
    monkeypatch.setattr(memory, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(memory, "_OWN_CGROUPS", tmp_path / "own")
    assert memory.free_on_host() == 2500
