"""`python -m tools.sweep`: plan an experiment's runs, and make them on this machine or on Slurm."""
