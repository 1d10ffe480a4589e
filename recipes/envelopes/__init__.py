"""The settings of the presets `sbs` and `theta`."""
