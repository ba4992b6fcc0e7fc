"""Times whole training jobs on models of real size, each in a fresh process."""
