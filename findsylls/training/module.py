"""The LightningModule that trains and fine-tunes every tagger."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from findsylls import SAMPLE_RATE
from findsylls.tagger import LargeHead, TaggerHead
from findsylls.tensors.batch import Frames
from findsylls.training.crops import SPECTRUM_HOP, Crops
from findsylls.training.optimizer import MuonAdamW
from findsylls.training.targets import TRACK_COUNT, VOWEL

_MUON_LAYERS = ("taps", "inlet", "mix", "expand", "project")


@dataclass(frozen=True)
class OptimizerOptions:
    """The learning rate rises over the first `warmup` share of the steps, and falls to 0 over the last `decay` share.

    `weight_decay` applies to the hidden matrices. `adapter_learning_rate` is for an `AdapterNetwork`'s adapters.
    """

    learning_rate: float
    adapter_learning_rate: float = 0.0
    weight_decay: float = 0.1
    warmup: float = 0.03
    decay: float = 1.0


class TrackLoss(nn.Module):
    """Binary cross-entropy of the tracks that `cue` predicts, and of the auxiliary tracks from a head of its own."""

    def __init__(self, cue: TaggerHead | LargeHead) -> None:
        super().__init__()
        self.cue = cue
        head = self._get_head()
        self.auxiliary_head = TaggerHead(head.channels, TRACK_COUNT - head.tracks)

    def _get_head(self) -> TaggerHead:
        return self.cue.out if isinstance(self.cue, LargeHead) else self.cue

    def forward(self, frames: Frames, batch: Crops) -> Tensor:
        hidden = (
            self.cue.compute_hidden(frames.values, frames.lengths) if isinstance(self.cue, LargeHead) else frames.values
        )
        logits = torch.cat([self._get_head().compute_logits(hidden), self.auxiliary_head.compute_logits(hidden)], 2)
        losses = F.binary_cross_entropy_with_logits(logits, batch.tracks.nan_to_num(), reduction="none")
        losses = (losses * ~batch.tracks.isnan()).sum((0, 1)) / batch.lengths.sum()
        return losses[:VOWEL].sum() + 0.3 * losses[VOWEL:].sum()


class TaggerModule(LightningModule):
    """Trains the parameters that require gradients, in place, on batches of `Crops` for `trainer.max_steps`.

    Args:
        frontend: a tagger's network, or `None` if the batches already hold its frames.
        losses: by name, a weight and a module `(Frames, Crops) -> Tensor`, which holds the stages that it trains.
            The frames' times count from the centre of the crop's first spectrum.
    """

    def __init__(
        self, frontend: nn.Module | None, losses: Mapping[str, tuple[float, nn.Module]], options: OptimizerOptions
    ) -> None:
        super().__init__()
        self.frontend: Any = frontend
        self.losses = nn.ModuleDict({name: loss for name, (_, loss) in losses.items()})
        self.loss_weights, self.options = {name: weight for name, (weight, _) in losses.items()}, options
        self.strict_loading = False  # checkpoints omit frozen parameters

    def training_step(self, batch: Crops, batch_index: int) -> Tensor:
        return self._compute_loss(batch, "train")

    def validation_step(self, batch: Crops, batch_index: int) -> Tensor:
        return self._compute_loss(batch, "validation")

    def _compute_loss(self, batch: Crops, split: str) -> Tensor:
        values = batch.inputs if self.frontend is None else self.frontend.forward_spectra(batch.inputs, batch.lengths)
        rate = SAMPLE_RATE / SPECTRUM_HOP / 2
        frames = Frames(values, batch.lengths // 2, rate, 0.25 / rate)
        losses = {name: loss(frames, batch) for name, loss in self.losses.items()}
        if not self.training or self.global_step % self.trainer.log_every_n_steps == 0:  # logging is slow
            self.log_dict({f"{split}/{name}": loss for name, loss in losses.items()}, prog_bar=True, batch_size=1)
        return torch.stack([self.loss_weights[name] * loss for name, loss in losses.items()]).sum()

    def configure_optimizers(self) -> Any:
        options, steps = self.options, self.trainer.max_steps
        groups: dict[str, dict[str, Any]] = {
            "matrices": {"params": [], "use_muon": True, "weight_decay": options.weight_decay},
            "adapters": {"params": [], "lr": options.adapter_learning_rate, "weight_decay": options.weight_decay},
            "others": {"params": [], "weight_decay": 0.01},
        }
        for name, weight in self.named_parameters():
            if weight.requires_grad:
                is_matrix = weight.dim() == 2 and name.split(".")[-2] in _MUON_LAYERS
                groups["adapters" if ".adapters." in name else "matrices" if is_matrix else "others"]["params"].append(
                    weight
                )
        optimizer = MuonAdamW(list(groups.values()), options.learning_rate)

        def get_scale(step: int) -> float:
            return min((step + 1) / steps / options.warmup, 1.0, (1 - step / steps) / options.decay)

        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, get_scale)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        for name, weight in self.named_parameters(remove_duplicate=False):
            if not weight.requires_grad:
                del checkpoint["state_dict"][name]
