#!/usr/bin/env bash
# Install the wheel in a new environment that cannot see this checkout, and run it there.
# The argument is uv's way to choose versions: highest, as a user's pip would, or lowest-direct.
set -euo pipefail
cd "$(dirname "$0")/.."

resolution=$1
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
install() { .venv/bin/uv pip install --quiet --python "$work/env/bin/python" "$@"; }

.venv/bin/python -m hatchling build --target wheel --directory "$work/dist"
.venv/bin/python -m venv --without-pip "$work/env"
# Naming pyproject.toml makes our dependencies direct ones, which alone are lowered.
install --resolution "$resolution" --requirements pyproject.toml "$work"/dist/*.whl
install pytest hypothesis
echo "$resolution: $(.venv/bin/uv pip freeze --quiet --python "$work/env/bin/python" | grep -E '^(jax|flax|numpy|transformers)==' | xargs)"

cp -R tests pyproject.toml "$work"
cd "$work"
unset PYTHONPATH
env/bin/python - <<'PYTHON'
import importlib.util, pathlib, sys
import specjax

assert pathlib.Path(specjax.__file__).is_relative_to(sys.prefix), specjax.__file__
assert importlib.util.find_spec("torch") is None, "torch is installed, so this cannot show that it is not needed"
PYTHON

# Beside the first, these are the quick tests that depend most on a library's version.
JAX_COMPILATION_CACHE_DIR=$work/compiled env/bin/python -m pytest -q -m "not hub" --basetemp "$work/tmp" \
    tests/test_install.py \
    tests/cli/test_{help,compile_cache,compiling}.py \
    tests/text/test_{tokenizer,tokenizer_classes}.py \
    tests/checkpoint/test_hub.py
