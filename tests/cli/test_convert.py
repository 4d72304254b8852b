import subprocess
import sys
from pathlib import Path

import pytest

from specjax.cli import main
from specjax.model.loading.kinds import load_model
from specjax.model.quantize import quantization_of

ROOT = Path(__file__).parents[2]
SOURCE = ROOT / "tests" / "golden" / "llama" / "bin-float32"


def run_script(*arguments, under):
    command = [*under, sys.executable, "-B", ROOT / "scripts" / "convert_checkpoint.py", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def test_the_folder_goes_to_stdout_and_progress_to_stderr(tmp_path, capsys):
    with pytest.raises(SystemExit) as exit:
        main(["convert", str(SOURCE), str(tmp_path / "out"), "--dtype", "bfloat16"])
    out, err = capsys.readouterr()
    assert (exit.value.code, out) == (0, f"{tmp_path / 'out'}\n")
    assert "Converting" in err
    assert load_model(tmp_path / "out").dtype == "bfloat16"


@pytest.mark.slow
def test_quantize_packs_the_matrices(tmp_path):
    with pytest.raises(SystemExit, match="0"):
        main(["convert", str(SOURCE), str(tmp_path / "out"), "--quantize", "fp8"])
    assert quantization_of(load_model(tmp_path / "out")) == "fp8"


@pytest.mark.skipif(sys.platform != "linux", reason="space is claimed ahead only where posix_fallocate exists")
def test_running_out_of_space_is_one_line_and_leaves_nothing(tmp_path):
    run = run_script(SOURCE, tmp_path / "out", under=("bash", "-c", 'ulimit -f 8 && exec "$@"', "bash"))
    assert run.returncode != 0
    assert run.stdout == ""
    [line] = (line for line in run.stderr.splitlines() if not line.startswith("Converting"))
    assert "cannot write" in line
    assert not any(tmp_path.iterdir())
