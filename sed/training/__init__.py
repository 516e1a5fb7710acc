"""Learns a detector from tagged and unlabelled clips.

`passes` trains a system: `loop` repeats the step of a `Learner` and saves the run, and `calibration` ends it.
"""
