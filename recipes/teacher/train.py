"""Train the optional teacher of both taggers: the architecture of `tagger-large` on Whisper-small."""

from pathlib import Path

from recipes.common.training import parse_run, train_tagger
from recipes.tagger_large.train import build_model

if __name__ == "__main__":
    train_tagger(parse_run(Path(__file__).with_name("config.toml"), __doc__), build_model)
