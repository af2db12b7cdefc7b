from concurrent.futures import ThreadPoolExecutor

import pytest

from dtypesweep.backends import cache


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("DTYPESWEEP_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-1], lambda b: b[:-1] + b"?"])
def test_a_damaged_entry_is_a_miss(folder, damage):
    cache.store("key", b"code")
    assert cache.fetch("key") == b"code"
    (folder / "key").write_bytes(damage((folder / "key").read_bytes()))
    assert cache.fetch("key") is None


def test_an_entry_under_another_name_is_a_miss(folder):
    cache.store("key", b"code")
    (folder / "key").rename(folder / "other")
    assert cache.fetch("other") is None


def test_a_cache_that_cannot_be_written_is_a_miss(folder):
    folder.write_text("a file, where even root cannot make a folder")
    cache.store("key", b"code")
    assert cache.fetch("key") is None


def test_readers_never_see_half_of_a_write(folder):
    contents = [bytes([i]) * 300_000 for i in range(4)]

    def write_then_read(turn):
        cache.store("key", contents[turn % 4])
        return cache.fetch("key") in contents

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(write_then_read, range(60)))
    assert [path.name for path in folder.iterdir()] == ["key"]
