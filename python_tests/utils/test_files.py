import multiprocessing
import os
import signal

import pytest
import torch

from pft3a_fast.utils.files import hash_tensors, read_tensors, write_atomically, write_tensors


def test_read_tensors_returns_written_tensors(tmp_path):
    shared = torch.randn(3, 4)
    tensors = {
        "weight": shared,
        "tied": shared,
        "turned": shared.T,
        "cell": shared[:1, 2],
        "negated": torch.randn(1, dtype=torch.cfloat).conj().imag,
        "scalar": torch.tensor(True),
        "empty": torch.empty(0, 3),
        "half": shared.bfloat16(),
    }
    write_tensors(tmp_path / "f", tensors, "thing", 1, {"name": "Zürich"})
    loaded, metadata = read_tensors(tmp_path / "f", "thing", 1)
    torch.testing.assert_close(loaded, tensors, rtol=0, atol=0)
    assert metadata == {"name": "Zürich"}


def test_read_tensors_rejects_any_flipped_bit(tmp_path):
    path = tmp_path / "f"
    write_tensors(path, {"a": torch.ones(2), "b": torch.tensor([[True, False]])}, "thing", 3, [0.5, "é"])
    whole = path.read_bytes()
    with path.open("r+b", buffering=0) as file:
        for bit in range(8 * len(whole)):
            os.pwrite(file.fileno(), bytes([whole[bit // 8] ^ 1 << bit % 8]), bit // 8)
            with pytest.raises(ValueError, match=r"damaged|must hold a saved thing"):
                read_tensors(path, "thing", 3)
            os.pwrite(file.fileno(), whole, 0)
    assert read_tensors(path, "thing", 3)[1] == [0.5, "é"]


def test_hash_tensors_ignores_only_strides():
    x = torch.zeros(2, 3)
    others = {"a": x}, {"b": x}, {"a": x.T}, {"a": x.int()}, {"a": x + 1}
    assert len({*map(hash_tensors, others), hash_tensors({"a": x}, "note")}) == 6
    y = torch.randn(2, 3)
    assert hash_tensors({"a": y.T, "b": x}) == hash_tensors({"b": x, "a": y.T.contiguous()})


def test_write_tensors_preserves_file_mode(tmp_path):
    (tmp_path / "usual").touch()
    (tmp_path / "old").touch(0o400)
    for name in ("new", "old"):
        write_tensors(tmp_path / name, {}, "thing", 1)
    assert (tmp_path / "new").stat().st_mode == (tmp_path / "usual").stat().st_mode
    assert (tmp_path / "old").stat().st_mode & 0o777 == 0o400


def die_while_saving(path):
    with write_atomically(path) as temporary:
        temporary.write_text("half")
        os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_write_tensors_removes_only_stale_scratch_directories(tmp_path):
    with write_atomically(tmp_path / "live") as live:
        live.write_text("whole")
        child = multiprocessing.get_context("fork").Process(target=die_while_saving, args=[tmp_path / "killed"])
        child.start()
        child.join()
        assert len(list(tmp_path.iterdir())) == 2
        write_tensors(tmp_path / "next", {}, "thing", 1)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["live", "next"]
    assert (tmp_path / "live").read_text() == "whole"
