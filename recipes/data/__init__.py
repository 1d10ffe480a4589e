"""Data preparation: the speech corpus, its forced alignments and the non-speech sounds. See README.md."""
