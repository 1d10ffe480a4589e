"""A program for torchrun. It writes the ids and shards that its rank read from each kind of Hugging Face data set."""

import json
import os
import sys
from pathlib import Path


def main(output_directory):
    from datasets import Dataset, IterableDataset
    from datasets.distributed import split_dataset_by_node
    from lightning import Trainer

    from findsylls import Syllabifier
    from findsylls.corpus.predict import Predictor, Recordings

    trainer = Trainer(accelerator="cpu", devices=2, strategy="ddp", logger=False, enable_progress_bar=False)
    rank, read_shards = trainer.global_rank, output_directory / "shards"

    def generate_rows(shards):
        for shard in shards:
            (read_shards / f"{os.environ['RANK']}-{shard}").touch()
            yield from ({"id": str(12 * shard + row), "audio": [0.0] * 800} for row in range(12))

    read_shards.mkdir(exist_ok=True)
    stream = IterableDataset.from_generator(generate_rows, gen_kwargs={"shards": list(range(5))})
    table = Dataset.from_dict({"id": range(60), "audio": [[0.0] * 800] * 60})
    sources = {
        "stream": stream,
        "mapped and filtered": stream.map(lambda row: {"text": row["id"]}).filter(lambda row: row["text"]),
        "shuffled": stream.shuffle(),
        "split by node": split_dataset_by_node(stream, rank, 2),
        "shuffled and split by node": split_dataset_by_node(stream.shuffle(), rank, 2),
        "shuffled map-style": table.shuffle(),
        "map-style and split by node": split_dataset_by_node(table, rank, 2),
    }
    report, predictor = {}, Predictor(Syllabifier.from_preset("sbs"))
    for name, source in sources.items():
        batches = trainer.predict(predictor, datamodule=Recordings(source))
        shards = sorted(int(path.name[2:]) for path in read_shards.glob(f"{rank}-*"))
        report[name] = {"ids": [result.id for batch in batches for result in batch], "shards": shards}
    (output_directory / f"{rank}.json").write_text(json.dumps(report))
    trainer.strategy.barrier()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
