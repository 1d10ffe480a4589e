"""lhotse's cuts, recordings and supervisions, parsed as data: its own loader runs the commands that they contain."""

from typing import Any

from findsylls.data.columns import Record, validate_segment


def is_lhotse_entry(entry: dict[str, Any]) -> bool:
    """Whether a JSON object is a cut or a recording. A table may also have a column `recording`."""
    return isinstance(entry.get("recording"), dict) or any(
        isinstance(entry.get(key), list) and entry[key] and isinstance(entry[key][0], dict)
        for key in ("sources", "tracks")
    )


def parse_entry(entry: dict[str, Any]) -> Record:
    """Parse a cut or a recording. The record's audio is the list of the files that have its channels."""
    cut = {"id": entry["id"], "recording": entry} if "sources" in entry else entry
    # Resampling changes no time, and every recording is resampled to the model's rate anyway.
    if "tracks" in cut or any(step["name"] != "Resample" for step in cut["recording"].get("transforms") or ()):
        raise ValueError("mixed cuts and transforms are unsupported; write the audio with lhotse's `save_audios` first")
    sources, selected = cut["recording"]["sources"], cut.get("channel")
    if selected is None:
        selected = [channel for source in sources for channel in source["channels"]]
    selected = {selected} if isinstance(selected, int) else set(selected)
    sources = [source for source in sources if selected & set(source["channels"])]
    sources.sort(key=lambda source: min(source["channels"]))
    channels = [channel for source in sources for channel in source["channels"]]
    if not selected <= set(channels) or 1 < len(selected) < len(channels):
        raise ValueError(f"channel={sorted(selected)} must be one channel of a file, or all channels of its files")
    if unsupported := [source["type"] for source in sources if source["type"] != "file"]:
        raise ValueError(f"unsupported source type {unsupported[0]!r}; only files are read")
    start = None if "sources" in entry else float(cut["start"])
    return Record(
        [source["source"] for source in sources],
        str(cut["id"]),
        *validate_segment(start, None if start is None else start + cut["duration"]),
        None if len(selected) == len(channels) else channels.index(min(selected)) + 1,
        metadata=get_cut_metadata(cut),
    )


def get_cut_metadata(cut: dict[str, Any]) -> dict[str, Any]:
    """The fields of the first supervision, with the text of all in time order, and all their speakers."""
    supervisions = sorted(cut.get("supervisions") or [{}], key=lambda supervision: supervision.get("start", 0))
    metadata = supervisions[0] | (supervisions[0].get("custom") or {})
    if len(supervisions) > 1:
        texts, speakers = ([str(entry[key]) for entry in supervisions if entry.get(key)] for key in ("text", "speaker"))
        metadata |= {"text": " ".join(texts)} | ({"speaker": ", ".join(dict.fromkeys(speakers))} if speakers else {})
    return metadata | (cut.get("custom") or {})
