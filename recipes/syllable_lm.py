"""Train a tiny causal language model on syllable units, and say how much it gains over a unigram model."""

import argparse
import zlib
from pathlib import Path

import torch
import torch.nn.functional as F
from lightning import LightningModule, Trainer, seed_everything
from torch import nn
from torch.utils.data import DataLoader

import findsylls
from findsylls.corpus.dataset import TokenDataset, collate


class SyllableLM(LightningModule):
    def __init__(self, units, width=128):
        super().__init__()
        self.units = units
        self.embed = nn.Embedding(self.units + 1, width)  # the extra one starts a sequence
        self.timing = nn.Linear(1, width)
        self.recurrent = nn.GRU(width, width, batch_first=True)
        self.predict = nn.Sequential(nn.Dropout(0.2), nn.Linear(width, self.units))

    def loss(self, out):
        previous = F.dropout(self.embed(F.pad(out.units, [1, 0], value=self.units)), 0.3, self.training)
        hidden, _ = self.recurrent(previous + self.timing(F.pad(out.durations, [1, 0])[..., None]))
        return F.cross_entropy(self.predict(hidden[:, :-1])[out.mask], out.units[out.mask]), int(out.counts.sum())

    def training_step(self, batch):
        return self.loss(batch)[0]

    def validation_step(self, batch):
        loss, tokens = self.loss(batch)
        self.log("held_out_loss", loss, batch_size=tokens)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 3e-3, weight_decay=0.1)


def is_held_out(path: Path) -> bool:
    """True for one speaker in twenty. A file's name starts with its speaker."""
    return zlib.crc32(path.name.split("-")[0].encode()) % 20 == 0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, nargs="+")
    parser.add_argument("--work", type=Path, required=True, help="a folder for the token stores")
    parser.add_argument("--preset", default="units", help="one without a codebook gets mean pooling and --units")
    parser.add_argument("--units", type=int, default=1024)
    parser.add_argument("--epochs", type=int, default=6)
    args = parser.parse_args()
    seed_everything(0)

    model = findsylls.Syllabifier.from_preset(args.preset)
    if model.codebook is None:
        findsylls.tokenize(args.corpus, args.work / f"{args.preset}-embeddings", args.preset)
        model = findsylls.fit_units(args.work / f"{args.preset}-embeddings", args.units)
    store, units = args.work / f"{args.preset}-{model.codebook.size}", model.codebook.size
    findsylls.tokenize(args.corpus, store, model, embeddings=False)
    rows = sorted((row for row in TokenDataset(store) if len(row.times)), key=lambda row: row.file)
    train, held_out = ([row for row in rows if is_held_out(Path(row.file)) == side] for side in (False, True))

    trainer = Trainer(
        max_epochs=args.epochs, devices=1, logger=False, enable_checkpointing=False, enable_progress_bar=False
    )
    trainer.fit(
        SyllableLM(units),
        DataLoader(train, batch_size=16, shuffle=True, collate_fn=collate),
        DataLoader(held_out, batch_size=16, collate_fn=collate),
    )
    seen, unseen = (torch.cat([torch.from_numpy(row.units) for row in part]) for part in (train, held_out))
    counts = seen.bincount(minlength=units) + 1
    loss, unigram = trainer.callback_metrics["held_out_loss"], -(counts / counts.sum()).log()[unseen].mean()
    print(f"held-out loss: {loss:.3f} nats a token")
    print(f"unigram baseline: {unigram:.3f}; gain: {unigram - loss:.3f}")
    print(f"{50 * sum(row.duration for row in held_out) / len(unseen):.1f} times fewer tokens than frames at 50 Hz")


if __name__ == "__main__":
    main()
