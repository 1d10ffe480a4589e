"""Train the default preset, `tagger`: a causal convolutional network on log-mel bands."""

from pathlib import Path

from findsylls import Syllabifier
from findsylls.tagger import CausalNetwork, TagDecoder, TaggerHead
from recipes.common.training import Config, parse_run, train_tagger


def build_model(config: Config) -> Syllabifier:
    frontend = CausalNetwork(**config["frontend"])
    return Syllabifier(frontend, TagDecoder(**config["decoder"]), TaggerHead(frontend.channels, 4), **config["model"])


if __name__ == "__main__":
    train_tagger(parse_run(Path(__file__).with_name("config.toml"), __doc__), build_model)
