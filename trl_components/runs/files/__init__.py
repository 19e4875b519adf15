"""The files of a run folder, their formats and their migrations."""
