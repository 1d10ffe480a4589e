"""Build the API reference in site/ with pdoc. Any warning of pdoc's, such as of a name that it cannot find, fails."""

import pkgutil
import sys
import warnings
from importlib import import_module
from pathlib import Path

import pdoc

import findsylls

# The package loads its names on first use, and its jobs load torch late, but pdoc looks only at what is there.
vars(findsylls).update({name: getattr(findsylls, name) for name in findsylls.__all__})
for job in pkgutil.iter_modules(import_module("findsylls.jobs").__path__, "findsylls.jobs."):
    vars(import_module(job.name)).setdefault("Syllabifier", findsylls.Syllabifier)

pdoc.render.configure(docformat="google")
names = [part.name for part in pkgutil.iter_modules(findsylls.__path__) if part.name not in ("cli", "__main__")]
with warnings.catch_warnings(record=True) as caught:
    pdoc.pdoc("findsylls", *(f"findsylls.{name}" for name in names), output_directory=Path("site"))
sys.exit("\n".join(str(one.message) for one in caught if "pdoc" in one.filename) or None)
