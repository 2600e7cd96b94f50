"""`python -m duckopt`."""

from duckopt.cli import main

main(prog_name="duckopt")
