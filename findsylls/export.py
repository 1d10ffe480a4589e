"""Export of a model to one file that runs without this package: ONNX, a `torch.export` program, or TorchScript."""

import copy
import io
import logging
import warnings
from contextlib import redirect_stderr
from pathlib import Path

import torch
from torch import Tensor, nn

from findsylls import SAMPLE_RATE, InputError
from findsylls.features import MelPower
from findsylls.io.outputs import check_output_file, write_output_file
from findsylls.jobs import models
from findsylls.model.syllabifier import Syllabifier


def export(model: models.ModelLike, path: str | Path) -> None:
    """Write `FILE.onnx`, `FILE.pt2` or `FILE.pt`, each to be called with `waveform` and `lengths` at 16 kHz.

    `model` is a `Syllabifier`, a preset's name or a saved model's directory. ONNX and `.pt2` take any batch size and
    length, and need a tagger's segmenter, whose shapes do not depend on the data. TorchScript takes any preset.
    """
    path = Path(path)
    check_output_file(path, "export", models.get_model_files(model))
    suffix = path.suffix.lower()
    if suffix == ".pt" and not hasattr(torch.jit, "script"):
        raise InputError(
            f"{path}: torch {torch.__version__} has no TorchScript. Write FILE.onnx or FILE.pt2 instead, "
            "or install this package with its extra `torchscript`, which keeps a torch that has it."
        )
    syllabifier = models.load_model(model) if models.to_model_spec(model) is None else models.load_model(model, "cpu")
    frozen = copy.deepcopy(syllabifier).cpu().requires_grad_(False).eval()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch's internal deprecations
        data = {".pt": _serialize_torchscript, ".pt2": _serialize_program, ".onnx": _serialize_onnx}[suffix](frozen)
    with write_output_file(path, "export") as temporary_path:
        temporary_path.write_bytes(data)


class _DictOutputWrapper(nn.Module):
    """Returns a plain dict, so that loading the file needs no class of this package."""

    def __init__(self, model: Syllabifier) -> None:
        super().__init__()
        self.model = model

    def forward(self, waveform: Tensor, lengths: Tensor) -> dict[str, Tensor]:
        # torch.export specializes on sizes 0 and 1, so the padding keeps every size above those.
        waveform = nn.functional.pad(waveform, [0, 1280])
        return {name: field for name, field in self.model(waveform, lengths)._asdict().items() if field is not None}


class _MatmulMelPower(MelPower):
    """Computes the DFT as a matrix product. ONNX Runtime's 400-point DFT operator is forty times slower."""

    basis: Tensor
    even: Tensor
    odd: Tensor

    def __init__(self, original: MelPower) -> None:
        super().__init__(1)
        self.filters = original.filters
        angle = 2 * torch.pi / self.size * torch.arange(self.size).double()[:, None] * torch.arange(self.size // 2 + 1)
        sinusoids, half = torch.stack([angle.cos(), angle.sin()], 1).float(), self.size // 2
        self.register_buffer("basis", self.window[:, None] * sinusoids.flatten(1))
        self.register_buffer("even", sinusoids[:half, :, 0::2].flatten(1))
        self.register_buffer("odd", sinusoids[:half, :, 1::2].flatten(1))

    def compute_spectra(self, frames: Tensor) -> Tensor:
        real, imaginary = (frames @ self.basis).square().chunk(2, -1)
        return real + imaginary

    def forward(self, frames: Tensor) -> Tensor:
        """One radix-2 step halves the work: even bins use the sum of the frame's halves, odd ones the difference."""
        first, second = (frames * self.window).chunk(2, -1)
        even, odd = (first + second) @ self.even, (first - second) @ self.odd
        return (even * even) @ self.filters[0::2].repeat(2, 1) + (odd * odd) @ self.filters[1::2].repeat(2, 1)


def _serialize_torchscript(model: Syllabifier) -> bytes:
    data = io.BytesIO()
    torch.jit.save(torch.jit.script(model), data)
    return data.getvalue()


def _export_program(model: Syllabifier) -> torch.export.ExportedProgram:
    waveform = torch.randn(3, 30 * SAMPLE_RATE + 77, generator=torch.Generator().manual_seed(0))
    example = waveform, torch.tensor([9000, 8000, 7000])
    dynamic = torch.export.Dim.DYNAMIC
    shapes = {0: dynamic, 1: dynamic}, {0: dynamic}
    try:
        with torch.no_grad(), redirect_stderr(io.StringIO()):  # on failure torch prints the whole graph
            return torch.export.export(_DictOutputWrapper(model), example, dynamic_shapes=shapes, strict=False)
    except InputError:
        raise
    except Exception as error:  # the tracer's errors share no narrower base class
        stages = ", ".join(type(stage).__name__ for stage in model.children())
        raise InputError(
            f"This model ({stages}) cannot be written as ONNX or .pt2: its loops or shapes depend on the data. "
            "The taggers and `units` can, and TorchScript (FILE.pt) takes any preset."
        ) from error


def _serialize_program(model: Syllabifier) -> bytes:
    program, data = _export_program(model), io.BytesIO()
    program.example_inputs = None
    torch.export.save(program, data)
    return data.getvalue()


def _serialize_onnx(model: Syllabifier) -> bytes:
    names = list(_DictOutputWrapper(model)(torch.zeros(1, SAMPLE_RATE), torch.tensor([SAMPLE_RATE])))
    for name, stage in list(model.named_modules()):
        if type(stage) is MelPower:
            model.set_submodule(name, _MatmulMelPower(stage))
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    traced = _export_program(model)
    program = torch.onnx.export(traced, input_names=["waveform", "lengths"], output_names=names, verbose=False)
    assert program is not None
    proto = program.model_proto
    for node in proto.graph.node:
        del node.metadata_props[:]  # stack traces, which contain local paths
    return proto.SerializeToString()
