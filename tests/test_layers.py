"""Imports point down the layers, and importing the package stays cheap."""

import ast
from importlib.util import resolve_name
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "specjax"

# Lowest first. Parts that share a layer know nothing of each other. `__init__` stands for the public names.
LAYERS = [
    {"errors"},
    {"atomic", "encoding", "paths", "pytree", "terminal"},
    {"checksums"},
    {"kernels"},
    {"paged_attention"},
    {"cache", "checkpoint", "media"},
    {"model"},
    {"grammar"},
    {"decode", "text"},
    {"engine"},
    {"serve", "bench", "train"},
    {"__init__"},
    {"cli"},
    {"__main__"},
]
HEIGHT = {part: height for height, layer in enumerate(LAYERS) for part in layer}


def imports(node, package, eager=True):
    """Yield each dotted name imported under `node`, and whether importing the module runs that import."""
    if isinstance(node, ast.Import):
        yield from ((alias.name, eager) for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        module = resolve_name("." * node.level + (node.module or ""), package)
        yield from ((f"{module}.{alias.name}", eager) for alias in node.names)
    in_function = isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
    for_types = node.body if isinstance(node, ast.If) and ast.unparse(node.test).endswith("TYPE_CHECKING") else []
    for child in ast.iter_child_nodes(node):
        yield from imports(child, package, eager and not in_function and child not in for_types)


def faults(path, source):
    """What is wrong with the imports of the module at `path`, which is relative to the package."""
    part = path.with_suffix("").parts[0]
    if part not in HEIGHT:
        yield f"{path} is in no layer"
        return
    for name, eager in imports(ast.parse(source), ".".join(["specjax", *path.parent.parts])):
        library, _, rest = name.partition(".")
        if library == "torch" and eager:
            yield f"{path} imports torch at module level"
        if library != "specjax":
            continue
        other = rest.partition(".")[0]
        other = other if other in HEIGHT else "__init__"
        if name.startswith("specjax.model.families") and part not in ("model", "__init__"):
            yield f"{path} imports a family, and not `Target`"
        elif other != part and HEIGHT[other] >= HEIGHT[part]:
            yield f"{path} imports {name}, which is not below it"
        elif part == "__init__" and eager:
            yield f"{path} imports {name} eagerly"


def test_the_package_keeps_to_its_layers():
    files = sorted(PACKAGE.rglob("*.py"))
    assert files
    assert [fault for file in files for fault in faults(file.relative_to(PACKAGE), file.read_bytes())] == []


@pytest.mark.parametrize(
    ("path", "source", "cause"),
    [
        ("model/x.py", "import specjax.decode.tree", "not below"),
        ("model/x.py", "from specjax import decode", "not below"),
        ("model/x.py", "if TYPE_CHECKING:\n from specjax.decode import Tree", "not below"),
        ("decode/x.py", "class A:\n def f(self):\n  from specjax.engine import LLM", "not below"),
        ("decode/drafters/__init__.py", "from ...engine import llm", "not below"),
        ("engine/x.py", "from specjax import SamplingParams", "not below"),
        ("serve/x.py", "from specjax.bench import load", "not below"),
        ("errors.py", "from . import paged_attention", "not below"),
        ("__init__.py", "from specjax.engine import LLM", "eagerly"),
        ("model/x.py", "try:\n import torch.nn\nexcept ImportError:\n pass", "torch"),
        ("model/x.py", "if TYPE_CHECKING:\n pass\nelse:\n from torch import nn", "torch"),
        ("train/x.py", "from specjax.model.families.llama import Llama", "a family"),
        ("utils.py", "", "no layer"),
    ],
)
def test_a_planted_fault_is_found(path, source, cause):
    [fault] = faults(Path(path), source)
    assert cause in fault


@pytest.mark.parametrize(
    ("path", "source"),
    [
        ("decode/drafters/x.py", "from ..tree import Tree\nfrom specjax.model import Target"),
        ("cli/x.py", "from specjax import LLM, serve"),
        ("__init__.py", "if TYPE_CHECKING:\n from specjax.engine import LLM"),
        ("model/x.py", "def f():\n import torch"),
    ],
)
def test_an_allowed_import_passes(path, source):
    assert list(faults(Path(path), source)) == []
