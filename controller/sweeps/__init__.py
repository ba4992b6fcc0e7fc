"""Many runs of one experiment, with settings that Optuna chooses."""
