"""The reference pages of the manual agree with the code. test_project.py runs the examples."""

import inspect
import re
import runpy

import pytest
from conftest import ROOT

import findsylls
from findsylls.evaluation.matching import ScoringOptions
from findsylls.evaluation.references import AnnotationOptions
from findsylls.export import export
from findsylls.jobs.runtime import RuntimeOptions
from findsylls.plot import plot_file
from findsylls.presets.catalog import PRESETS, Weights

DOCS = ROOT / "docs"
JOB_NAMES = ("syllabify", "rates", "evaluate", "finetune", "tokenize", "fit_units", "import_units")
JOBS = [*(getattr(findsylls, name) for name in JOB_NAMES), plot_file, export]


def read_page(name):
    return (DOCS / name).read_text(encoding="utf-8")


def test_command_reference_is_up_to_date():
    expected = runpy.run_path(str(DOCS / "write_commands.py"))["render_page"]()
    assert read_page("commands.md") == expected, "run `python docs/write_commands.py`"


@pytest.mark.parametrize(
    "function", [*JOBS, RuntimeOptions, AnnotationOptions, ScoringOptions], ids=lambda function: function.__name__
)
def test_python_reference_has_the_real_signature(function):
    signature = inspect.signature(function)
    parameters = [parameter.replace(annotation=parameter.empty) for parameter in signature.parameters.values()]
    expected = function.__name__ + str(inspect.Signature(parameters))
    assert expected in " ".join(read_page("python.md").split())


def test_presets_page_marks_exactly_the_unverified_presets():
    rows = re.findall(r"^\| `([\w-]+)` \|(.*)", read_page("presets.md").split("\n## ")[1], re.MULTILINE)
    actual = {name: "**never run**" in cells for name, cells in rows}
    assert actual == {name: preset.weights == Weights.UNVERIFIED for name, preset in PRESETS.items()}


def test_links_to_sections_of_the_manual_resolve():
    for page in (*ROOT.glob("*.md"), *DOCS.glob("*.md")):
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#([^)]+)\)", page.read_text(encoding="utf-8")):
            text = (page.parent / path if path else page).read_text(encoding="utf-8")
            headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings], page
