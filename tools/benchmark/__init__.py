"""`python -m tools.benchmark`: what is timed, and how each contestant does it."""
