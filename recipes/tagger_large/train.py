"""Train the preset `tagger-large`: adapters, convolutions and a transcriber on Whisper's frozen encoder."""

from pathlib import Path

from findsylls import Syllabifier
from findsylls.encoders import TransformersEncoder
from findsylls.tagger import AdapterNetwork, CTCTranscriber, LargeHead, TagDecoder
from recipes.common.training import Config, parse_run, train_tagger


def build_model(config: Config) -> Syllabifier:
    frontend = AdapterNetwork(TransformersEncoder.from_pretrained(**config["encoder"]), **config["frontend"])
    cue, transcriber = LargeHead(frontend.channels, **config["cue"]), CTCTranscriber(frontend.channels)
    return Syllabifier(frontend, TagDecoder(**config["decoder"]), cue, transcriber=transcriber, **config["model"])


if __name__ == "__main__":
    train_tagger(parse_run(Path(__file__).with_name("config.toml"), __doc__), build_model)
