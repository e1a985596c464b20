"""`python -m bigkge.cli` is the `bigkge` command."""

from bigkge.cli import main

main()
