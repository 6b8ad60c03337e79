"""The population trainer, and the files of a run. It knows no task by name."""
