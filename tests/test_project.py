"""The project as a whole: its layers, its wheel, its recipes and the examples in its docs."""

import ast
import graphlib
import os
import re
import subprocess
import sys
import zipfile

import pytest
from conftest import ROOT, SAMPLE
from helpers import run_examples

# A layer may import from those before it in this list, which is the table of docs/architecture.md.
LAYERS = [
    *("ipa", "padded", "tensors", "io", "annotations", "evaluation", "measures"),
    *("features", "envelopes", "encoders", "tagger", "cues", "segmenters", "poolers", "codebook"),
    *("model", "presets", "training", "data", "store", "inference", "corpus", "jobs", "export", "plot"),
    *("cli", "__main__"),
]


def test_imports_follow_the_layer_order():
    graph = {}
    for path in (ROOT / "findsylls").rglob("*.py"):
        parts = path.relative_to(ROOT).with_suffix("").parts
        if parts[1] == "__init__":  # its imports are lazy
            continue
        imported = graph.setdefault(".".join(parts).removesuffix(".__init__"), set())
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("findsylls"):
                for name in (f"{node.module}.{alias.name}" for alias in node.names):
                    is_module = (ROOT / name.replace(".", "/")).is_dir() or (
                        ROOT / f"{name.replace('.', '/')}.py"
                    ).exists()
                    imported.add(name if is_module else node.module)
        for layer in {name.split(".")[1] for name in imported if "." in name}:
            assert LAYERS.index(layer) <= LAYERS.index(parts[1]), f"{path} imports {layer}"
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) > 80  # a cycle raises
    manual = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
    assert all(re.search(f"`{layer}/?`", manual) for layer in LAYERS[:-1])


def test_the_wheel_segments_offline_outside_the_checkout(tmp_path, tagger, speech):
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", tmp_path, ROOT], check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert wheel.getinfo("findsylls/checkpoints/tagger/model.safetensors").file_size < 15e6
        weights = [member for member in wheel.infolist() if member.filename.endswith("safetensors")]
        assert sum(member.file_size for member in weights) < 30e6  # Whisper's weights are not included
        wheel.extractall(tmp_path / "site")
    code = f"import findsylls as f; audio = f.load_audio({str(SAMPLE)!r}); "
    code += "print(f.__file__, int(f.Syllabifier.from_preset()(audio).counts))"
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONPATH": str(tmp_path / "site")}
    result = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.stdout.split() == [
        str(tmp_path / "site" / "findsylls" / "__init__.py"),
        str(int(tagger(speech).counts)),
    ]


PAGES = [
    path
    for path in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))
    if "```python" in path.read_text() or "\nfindsylls " in path.read_text()
]


@pytest.mark.filterwarnings("ignore:::lightning")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run(page, workspace, cli, capsys, tiny, units):
    run_examples(page.read_text(encoding="utf-8"), cli, capsys, tiny)


def test_relative_links_in_the_docs_resolve():
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / "checkpoints" / "README.md"):
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), (page, target)
