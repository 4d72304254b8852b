import json
import shutil
from pathlib import Path

import pytest
from safetensors.numpy import load_file, save_file

GOLDEN = Path(__file__).parent.parent / "golden"


@pytest.fixture(scope="session")
def golden():
    return GOLDEN


@pytest.fixture
def copy_of(tmp_path):
    """Copies a golden checkpoint, changing config.json's settings and any tensors. None drops a tensor."""

    def copy(case, tensors=None, **settings):
        folder = shutil.copytree(GOLDEN / "llama" / case, tmp_path / "my modèle")
        config = folder / "config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | settings))
        if tensors:
            merged = load_file(folder / "model.safetensors") | tensors
            save_file(
                {name: value for name, value in merged.items() if value is not None}, folder / "model.safetensors"
            )
        return folder

    return copy
