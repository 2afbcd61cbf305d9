"""The commands of `python -m steepest`, and the small language model that the demo trains."""
