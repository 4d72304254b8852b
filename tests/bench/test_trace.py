import pytest

from specjax.bench.measure.trace import Kernel, kernel_table, stage_shares, with_stages

HLO = """
  %fusion.1 = f32[1] fusion(%a), metadata={op_name="jit(f)/while/body/draft/while/body/add"}
  %fusion.2 = f32[1] fusion(%a), metadata={op_name="jit(f)/while/body/verify/add"}
  %custom-call.3 = f32[1] custom-call(%a), metadata={op_name="jit(f)/while/body/commit/dot"}
  %inner.4 = f32[1] fusion(%a), metadata={op_name="jit(attend)/add"}
  ROOT %compare.5 = pred[] fusion(%a), metadata={op_name="jit(f)/while/cond/lt"}
  %while.6 = (f32[1]) while(%a), body=%b, metadata={op_name="jit(f)/while"}
  %fusion.7 = f32[1] fusion(%a), metadata={op_name="jit(f)/while/body/accept/add"}
""" + "".join(
    f'%mpmd_map.{index} = f32[1] custom-call(%a), custom_call_target="mosaic_gpu_v2", '
    f'metadata={{op_name="jit(f)/while/body/{stage}/jit(project)/call_exported/{name}/mpmd_map"}}\n'
    for index, (stage, name) in enumerate([("draft", "small"), ("verify", "large"), ("commit", "small")])
)


def stages(events, rounds=1):
    return with_stages([Kernel(index, index + 1, *event) for index, event in enumerate(events)], HLO, rounds)


def test_a_stage_comes_from_the_operation_then_the_name_then_the_rounds_progress():
    events = [("while.6",), ("fusion_1",), ("fusion_1", "fusion.2"), ("inner_4",), ("gemm", "custom-call.3")]
    found = stages([*events, ("unknown",), ("compare_5",)])
    assert [kernel.stage for kernel in found] == ["draft", "verify", "verify", "commit", "commit", "other"]


def test_a_small_kernel_that_runs_early_takes_no_nameless_ones_with_it():
    events = {"d": ("fusion_1",), "v": ("fusion_2",), "c": ("gemm", "custom-call.3"), "?": ("mosaic",)}
    found = stages([events[letter] for letter in "d?v??d?dd v?vc??v?v c??".replace(" ", "") * 2], rounds=2)
    assert "".join(kernel.stage[0] for kernel in found) == "ddvdddddd vvvcvvvvv ccc".replace(" ", "") * 2
    assert [kernel.stage for kernel in stages([events["?"]])] == ["other"]


def test_a_mosaic_kernel_goes_only_to_a_stage_that_calls_it():
    """A draft model's commit is nearly all such kernels, and the next round begins with small ones of `accept`."""
    events = {"s": ("small_mosaic_gpu_kernel",), "l": ("large_mosaic_gpu_kernel",), "a": ("fusion_7",)}
    events |= {"d": ("fusion_1",), "v": ("fusion_2",), "c": ("gemm", "custom-call.3")}
    found = stages([events[letter] for letter in "aaa dsssd vllv a c sss c".replace(" ", "") * 3], rounds=3)
    assert "".join(kernel.stage[0] for kernel in found if "mosaic" in kernel.name) == "dddvvccc" * 3


def test_overlap_is_charged_once_and_the_table_sums_to_the_round():
    kernels = [
        Kernel(0, 10, "a", stage="draft"),
        Kernel(2, 16, "b", stage="verify"),
        Kernel(20, 24, "b", stage="verify"),
    ]
    assert stage_shares(kernels) == {"draft": 0.5, "verify": 0.5, "accept": 0, "commit": 0, "other": 0}
    table = kernel_table(kernels, rounds=2, round_us=12)
    assert [(row["kernel"], row["calls"], row["us"]) for row in table] == [
        ("(gaps)", None, 2),
        ("a", 0.5, 5),
        ("b", 1, 5),
    ]
    assert sum(row["share"] for row in table) == pytest.approx(1)
