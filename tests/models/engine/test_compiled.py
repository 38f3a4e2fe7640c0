import runpy
from pathlib import Path

import pytest
from numba.core import caching

SOURCE = "from meshplan.models.pipeline.compiled import compiled\n@compiled\ndef double(x):\n    return 2 * x\n"


@pytest.fixture
def define(tmp_path):
    (tmp_path / "loop.py").write_text(SOURCE)
    return lambda: runpy.run_path(str(tmp_path / "loop.py"), run_name=__name__)["double"]


def test_a_loop_is_cached_and_outlives_a_damaged_cache(define):
    first, second = define(), define()
    assert (first(2), second(3), len(second.stats.cache_hits)) == (4, 6, 1)
    for path in Path(second.stats.cache_path).glob("loop.*.nb?"):
        path.write_bytes(b"cut")
    assert define()(4) == 8


@pytest.mark.parametrize(
    ("kind", "method"),
    [(caching._CacheLocator, "ensure_cache_path"), (caching.IndexDataCacheFile, "_open_for_write")],
    ids=["read-only", "full"],
)
def test_a_loop_runs_where_its_cache_cannot_be_written(define, monkeypatch, kind, method):
    def refuse(*_):
        raise OSError("the disk refuses")

    monkeypatch.setattr(kind, method, refuse)
    assert define()(2) == 4
