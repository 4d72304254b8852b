"""What can be checked of the manual without running it. test_running.py runs it."""

import ast
import builtins
import inspect
import json
import re
import tomllib

import pytest
import typer

from specjax import LLM, DrafterConfig
from specjax.cli import app
from specjax.model.presets import all_presets
from specjax.model.registry import model_types
from specjax.text.prompt_files import read_prompts
from tests.docs.pages import PAGES, PROGRAMS, ROOT, blocks, commands, page_id, prose

_CLI = typer.main.get_command(app)
_OTHER_TOOLS = ("jq", "pip")
_OTHERS_FILES = {"vllm/model_executor/models/medusa.py"}
_each_page = pytest.mark.parametrize("page", PAGES, ids=page_id)


def check_python(source):
    """Its names are defined, and what it takes from specjax, or from an `llm`, exists and accepts its arguments."""
    nodes, known = list(ast.walk(ast.parse(source))), {}
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom) and "specjax" in (line := ast.unparse(node)):
            exec(line, known)
    defined = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    defined |= {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    defined |= {node.asname or node.name.partition(".")[0] for node in nodes if isinstance(node, ast.alias)}
    defined |= {node.arg for node in nodes if isinstance(node, ast.arg)} | vars(builtins).keys()
    assert {node.id for node in nodes if isinstance(node, ast.Name)} - defined == set()

    def resolve(node):
        if isinstance(node, ast.Name):
            return LLM if node.id == "llm" else known.get(node.id)
        owner = resolve(node.value) if isinstance(node, ast.Attribute) else None
        return None if owner is None or isinstance(owner, property) else getattr(owner, node.attr)

    for node in nodes:
        resolve(node)
        if isinstance(node, ast.Call) and (function := resolve(node.func)):
            signature = inspect.signature(function.__init__ if isinstance(function, type) else function)
            arguments = [None] * ("self" in signature.parameters) + node.args
            bind = signature.bind_partial if any(isinstance(a, ast.Starred) for a in node.args) else signature.bind
            bind(*arguments, **{keyword.arg: None for keyword in node.keywords})


def check_command(words):
    match words:
        case ["specjax", *rest]:
            command = _CLI
            while hasattr(command, "commands"):
                command = command.commands[rest.pop(0)]
            values = command.make_context("specjax", rest).params
            for drafter in filter(None, [values.get("drafter"), *(values.get("drafters") or ())]):
                DrafterConfig.parse(drafter)
        case ["python", script, *rest]:
            source = (ROOT / script).read_text()
            assert [word for word in rest if word.startswith("--") and word not in source] == []
        case [".venv/bin/python", "-m", module]:
            assert (ROOT / f"{module.replace('.', '/')}.py").exists()
        case ["make", *rest]:
            targets = re.findall(r"^(\w+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
            assert {word for word in rest if "=" not in word} <= set(targets)
        case ["pytest", *rest]:
            assert all((ROOT / word).exists() for word in rest if word.startswith("tests"))
        case _:
            assert words[0] in _OTHER_TOOLS


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    for target in re.findall(r"\]\((?!https?:)([^)]*)\)", prose(page)):
        path, _, anchor = target.partition("#")
        yield (page.parent / path).resolve() if path else page.resolve(), anchor


def flags(command):
    own = {flag for each in command.params for flag in each.opts + each.secondary_opts}
    return own.union(*map(flags, getattr(command, "commands", {}).values()))


@_each_page
def test_its_examples_are_well_formed(page, tmp_path):
    check_python("\n".join(block.text for block in blocks(page) if block.language == "python"))
    for block in blocks(page):
        match block.language:
            case "sh":
                for words in commands(block.text):
                    check_command(words)
            case "jsonl" | "csv":
                (file := tmp_path / f"prompts.{block.language}").write_text(block.text)
                assert len(read_prompts(file)) > 1
            case "json":
                json.loads(f"{{{block.text}}}")  # the members that are to be added to a file
            case "toml":
                assert tomllib.loads(block.text)
            case other:
                assert other in ("python", "text")


@pytest.mark.parametrize("program", PROGRAMS, ids=page_id)
def test_a_program_is_well_formed(program):
    check_python(program.read_text())


@_each_page
def test_its_links_lead_somewhere(page):
    broken = [(path, anchor) for path, anchor in links(page) if not path.exists() or anchor not in anchors_of(path)]
    assert broken == []


def anchors_of(path):
    return {"", *anchors(path)} if path.suffix == ".md" else {""}


@_each_page
def test_the_python_files_that_it_names_exist(page):
    """A page may leave out the start of a path."""
    folders = ("specjax", "scripts", "tests", "examples")
    ours = [f"/{file.relative_to(ROOT)}" for folder in folders for file in (ROOT / folder).rglob("*.py")]
    named = set(re.findall(r"(?<=[` ])[\w/]+\.py\b", prose(page))) - _OTHERS_FILES
    assert {name for name in named if not any(file.endswith(f"/{name}") for file in ours)} == set()


def test_the_supported_models_are_the_registered_ones():
    families, presets = prose(ROOT / "docs/reference/models.md").split("## Presets")
    table = families.partition("\n## ")[0]
    assert set(re.findall(r"^\| `(\w+)` \|", table, re.MULTILINE)) - {"model_type"} == set(model_types())
    assert set(re.findall(r"`([\w.]+-[\w.-]+)`", presets)) == set(all_presets())


def test_the_index_has_every_page():
    index = ROOT / "docs/index.md"
    assert {page.resolve() for page in ROOT.glob("docs/*/*.md")} <= {path for path, _ in links(index)}


def test_every_page_has_a_link_to_it():
    linked = {path for page in PAGES for path, _ in links(page) if path != page.resolve()}
    assert {page.resolve() for page in PAGES[1:]} - linked == set()


def test_the_flags_in_the_prose_exist():
    scripts = " ".join(script.read_text() for script in (ROOT / "scripts").glob("*.py"))
    ours = {*flags(_CLI), *re.findall(r"--[\w-]+", scripts), "--help", "--no-deps"}
    text = " ".join(prose(page) for page in PAGES if page.name != "migrating.md")  # it has other engines' flags
    assert set(re.findall(r"(?<=[` ])--[a-z][a-z-]+", text)) - ours == set()


@pytest.mark.parametrize(
    ("check", "example", "cause"),
    [
        (check_python, "from specjax import Engine", "cannot import"),
        (check_python, "from specjax import LLM\nLLM(target)", "target"),
        (check_python, "from specjax import LLM\nLLM('a', draft='b')", "draft"),
        (check_python, "from specjax import SamplingParams\nSamplingParams(max_new_tokens=1)", "max_new_tokens"),
        (check_python, "from specjax import decode\ndecode.Sampling.create(1, heat=1)", "heat"),
        (check_python, "llm = None\nllm.complete('a')", "complete"),
        (check_python, "llm = None\nllm.load_lora('a')", "source"),
        (check_command, ["specjax", "generate", "a", "--heat", "1"], "--heat"),
        (check_command, ["specjax", "bench", "rounds", "a", "--drafter", "ngram,width=2"], "width"),
        (check_command, ["python", "scripts/rehearse.py", "--huge"], "--huge"),
    ],
)
def test_a_planted_fault_is_found(check, example, cause):
    with pytest.raises(Exception, match=cause):
        check(example)
