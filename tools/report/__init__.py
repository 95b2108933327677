"""`python -m tools.report`: tables and figures from run folders."""
