"""The losses beside that of the tracks. Each is `(Frames, Crops) -> Tensor`, and holds the stage that it trains."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from findsylls import SAMPLE_RATE, Frames, Syllables, ipa, padded
from findsylls.codebook import TranscribedCodebook
from findsylls.tagger import CTCTranscriber
from findsylls.training.crops import SPECTRUM_HOP, Crops
from findsylls.training.targets import SPEECH
from recipes.common.distillation import FEATURE_STEP
from recipes.common.transcripts import ALPHABET, MAX_LETTERS, Transcripts


class LetterLoss(nn.Module):
    """CTC, with a `penalty` in nats for each frame that emits a letter of another syllable.

    Plain CTC emits letters late, in the next syllable.
    """

    def __init__(self, transcriber: CTCTranscriber, transcripts: Transcripts, penalty: float = 3.0) -> None:
        super().__init__()
        self.transcriber, self.transcripts, self.penalty = transcriber, transcripts, penalty

    def forward(self, frames: Frames, batch: Crops) -> Tensor:
        syllables = self.transcripts.locate(batch.rows)
        letters = self.transcripts.letters[syllables.index] * syllables.is_usable[..., None]
        order, target_lengths = padded.find_nonzero(letters.flatten(1) > 0)
        targets = padded.gather(letters.flatten(1), order)

        owner = syllables.owner[:, ::2]
        scores = self.transcriber.compute_logits(frames.values).log_softmax(2)
        penalties = torch.full_like(scores, self.penalty)
        penalties.scatter_(2, padded.gather(letters, owner) * (owner >= 0)[..., None], 0.0)[..., 0] = 0
        # Frames without known letters emit the blank, at no cost.
        is_unknown = batch.tracks[:, ::2, SPEECH].isnan() | ((owner >= 0) & ~padded.gather(syllables.is_usable, owner))
        only_blank = F.pad(scores.new_zeros(1), [0, scores.size(2) - 1], value=-20.0)
        scores = torch.where(is_unknown[..., None], only_blank, scores - penalties)
        # torch's gradient is only right for normalized scores, so the normalizers are added separately.
        normalizers = scores.logsumexp(2, keepdim=True)
        normalized = (scores - normalizers).transpose(0, 1)
        loss = F.ctc_loss(normalized, targets, frames.lengths, target_lengths, reduction="sum", zero_infinity=True)
        return (loss - normalizers.sum()) / frames.lengths.sum()


class EmbeddingLoss(nn.Module):
    """Classifies each pooled syllable among the `unit_count` commonest transcriptions, by cosine similarity.

    Each transcription's prototype is computed from its letters, so rare and unseen syllables lie near similar ones.
    """

    type_letters: Tensor
    type_index: Tensor

    def __init__(
        self,
        pooler: nn.Module,
        transcripts: Transcripts,
        channels: int,
        unit_count: int = 8192,
        scale: float = 20.0,
        edge_noise: float = 0.01,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.pooler, self.transcripts = pooler, transcripts
        self.scale, self.edge_noise, self.dropout = scale, edge_noise, dropout
        types, index, counts = transcripts.letters.unique(dim=0, return_inverse=True, return_counts=True)
        order = (counts * (types[:, 0] > 0)).argsort(descending=True, stable=True)
        self.unit_count = min(unit_count, int((types[:, 0] > 0).sum()))
        self.register_buffer("type_letters", types[order], persistent=False)
        self.register_buffer("type_index", order.argsort()[index], persistent=False)
        self.letter_embedding = nn.Linear(2 * MAX_LETTERS * len(ALPHABET), 512, bias=False)
        nn.init.normal_(self.letter_embedding.weight, std=0.1)
        self.output = nn.Sequential(nn.LayerNorm(512), nn.Linear(512, channels))

    def forward(self, frames: Frames, batch: Crops) -> Tensor:
        located = self.transcripts.locate(batch.rows)
        edges = (torch.stack([located.first, located.last]) - 0.5) * (SPECTRUM_HOP / SAMPLE_RATE)
        start, end = edges + self.edge_noise * self.training * torch.randn_like(edges)  # as a tagger's errors
        frames = frames._replace(values=F.dropout1d(frames.values.mT, self.dropout, self.training).mT)
        embeddings = self.pooler(frames, Syllables(start, start, end.maximum(start), located.counts))
        usable = located.is_usable.nonzero(as_tuple=True)
        embeddings, types = self.scale * F.normalize(embeddings[usable], dim=1), self.type_index[located.index[usable]]
        # A rare transcription competes with the common ones, but is no class for other syllables.
        target_logits = (embeddings * self._compute_prototypes(self.type_letters[types])).sum(1)
        logits = (embeddings @ self._compute_prototypes(self.type_letters[: self.unit_count]).T).float()
        logits = logits.scatter_(1, types.clamp(max=self.unit_count - 1)[:, None], -1e4)
        return F.softplus(logits.logsumexp(1) - target_logits).sum() / max(len(types), 1)

    @torch.no_grad()
    def build_codebook(self) -> TranscribedCodebook:
        """The prototypes as a codebook, with the commonest transcription as unit 0."""
        letters = self.type_letters[: self.unit_count]
        prototypes = self._compute_prototypes(letters)
        codebook = TranscribedCodebook(*prototypes.shape, MAX_LETTERS)
        codebook.centroids.copy_(prototypes)
        codebook.letters.copy_(torch.tensor(list(map(ord, ALPHABET)))[letters.cpu()])
        return codebook

    def _compute_prototypes(self, letters: Tensor) -> Tensor:
        """Each letter counts twice: alone (slot 0), and at its distance from the first vowel."""
        first_vowel = ((letters > 0) & (letters <= len(ipa.VOWELS))).int().argmax(1, keepdim=True)
        slots = padded.make_positions(letters) - first_vowel + MAX_LETTERS
        counts = torch.zeros(len(letters), self.letter_embedding.in_features, device=letters.device)
        for index in (letters, slots * len(ALPHABET) + letters):
            counts.scatter_add_(1, index, (letters > 0).float())
        return F.normalize(self.output(self.letter_embedding(counts)).float(), dim=1)


class FeatureLoss(nn.Module):
    """The squared error of a small network that predicts a teacher's standardized frames from the student's."""

    features: Tensor

    def __init__(self, channels: int, features: Tensor) -> None:
        super().__init__()
        sample = features[:: max(1, len(features) // 100_000)].float()
        sample = sample[sample.any(1)]
        self.register_buffer("features", features.sub_(sample.mean(0)).div_(sample.std(0)), persistent=False)
        self.expand, self.project = nn.Linear(channels, 512), nn.Linear(512, features.size(1))

    def forward(self, frames: Frames, batch: Crops) -> Tensor:
        rows = batch.rows[:, ::2] + 1  # a frame lies between two spectra
        # What a teacher makes of pauses and non-speech sounds is of no use.
        weights = batch.tracks[:, ::2, SPEECH].nan_to_num() * (rows > 0)
        targets = self.features[((rows + FEATURE_STEP // 2) // FEATURE_STEP).clamp(max=len(self.features) - 1)]
        errors = F.mse_loss(self.project(F.gelu(self.expand(frames.values))).float(), targets.float(), reduction="none")
        return (errors.mean(2) * weights).sum() / frames.lengths.sum()
