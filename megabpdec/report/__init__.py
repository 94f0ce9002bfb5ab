"""One offline page for a run, several runs or a study."""
