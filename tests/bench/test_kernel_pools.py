import pytest

from specjax.bench.results.report import Report


@pytest.mark.slow
@pytest.mark.parametrize(("flag", "kernel"), [("int8", "native int8"), ("fp8", "native float8_e4m3fn")])
def test_a_quantized_pool_is_timed_beside_the_plain_one_and_its_scales_count(bench, tmp_path, flag, kernel):
    shape = ("--batch", 2, "--context", 128, "--nodes", 1)
    assert bench("kernel", "tiny", *shape, "--kv-cache-dtype", flag, "--out", tmp_path)[0] == 0
    rows = Report.load(tmp_path / "kernel.json").tables["kernel"]
    per_vector = {row["kernel"]: row["gb_per_s"] * row["us"] * 1e3 / (2 * 128 * 2 * 2) for row in rows}
    assert per_vector == pytest.approx({"native": 8 * 2, kernel: 8 + 2})
