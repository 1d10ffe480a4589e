"""Train the pooler and the codebook of the preset `units-v2` on a frozen `tagger-large`, which `--teacher` names.

The units are the commonest syllables that this model transcribes in the corpus.
"""

from pathlib import Path

from findsylls import Syllabifier
from findsylls.model.serialization import save_module
from findsylls.tagger import SyllableEmbedding
from recipes.common.corpus import load_corpus
from recipes.common.distillation import distill
from recipes.common.losses import EmbeddingLoss
from recipes.common.training import Run, fit, parse_run


def train_units(run: Run) -> None:
    if run.teacher is None:
        raise SystemExit("--teacher is required: the model/ directory of recipes.tagger_large.")
    tagger = Syllabifier.from_pretrained(run.teacher).to(run.device)
    corpus = load_corpus(run.paths, ["labelled", "unlabelled", "validation"], run.device)
    distill(corpus, tagger, 0.0, list(corpus.splits))
    pooler = SyllableEmbedding(0, tagger.frontend.channels, **run.config["pooler"])
    loss = EmbeddingLoss(pooler, corpus.transcripts, pooler.channels, **run.config["loss"])
    fit(run, tagger.frontend, {"embeddings": (1.0, loss)}, corpus)

    codebook = loss.build_codebook()
    codebook.source = tagger.replace(pooler=pooler).get_embedding_source()
    for role, stage in {"pooler": pooler, "codebook": codebook}.items():
        save_module(stage, run.output_directory / "model" / role)


if __name__ == "__main__":
    train_units(parse_run(Path(__file__).with_name("config.toml"), __doc__))
