"""Random MIDI phrases on every General MIDI instrument.

A solo reed or brass instrument with a few notes a second is the music most like speech, and soundtracks have little
of it.
"""

from pathlib import Path
from random import Random

import mido

VOCAL_PROGRAMS = {52, 53, 54, 85, 91}  # choirs, whose vowels are syllables
PROGRAMS = [program for program in range(128) if program not in VOCAL_PROGRAMS] + 2 * list(range(56, 85))
PHRASE_TICKS = 4800  # five seconds
DRUM_CHANNEL = 9


def generate_part(random: Random, channel: int, beat_ticks: int) -> list[tuple[int, mido.Message]]:
    """The (tick, message) pairs of one instrument in one phrase."""
    messages = [(0, mido.Message("program_change", channel=channel, program=random.choice(PROGRAMS)))]
    tick, note = 0, random.randint(40, 80)
    duty_cycle, rest_probability = random.uniform(0.4, 1.1), random.uniform(0, 0.4)
    while (end := tick + beat_ticks * random.choice([1, 1, 1, 1, 2, 2, 3, 6])) < PHRASE_TICKS:
        note = min(max(note + random.randint(-4, 4), 35), 88)
        if random.random() > rest_probability:
            velocity = random.randint(80, 127) if channel == 0 else random.randint(30, 100)
            release = min(tick + int(duty_cycle * (end - tick)), PHRASE_TICKS)
            messages.append((tick, mido.Message("note_on", channel=channel, note=note, velocity=velocity)))
            messages.append((release, mido.Message("note_off", channel=channel, note=note)))
        tick = end
    return messages


def write_random_midi(path: Path, phrase_count: int, seed: int = 0) -> None:
    random, messages = Random(seed), []
    for phrase in range(phrase_count):
        beat_ticks = random.randint(90, 330)
        for channel in [0, *random.sample([1, 2, 3, DRUM_CHANNEL], random.choice([0, 0, 1, 2, 3]))]:
            part = generate_part(random, channel, beat_ticks)
            messages += [(phrase * PHRASE_TICKS + tick, message) for tick, message in part]
    track, previous_tick = mido.MidiTrack(), 0
    for tick, message in sorted(messages, key=lambda pair: pair[0]):
        track.append(message.copy(time=tick - previous_tick))
        previous_tick = tick
    mido.MidiFile(tracks=[track]).save(path)
