"""What is checked before a run, for `train` and `doctor` alike."""
