"""`python -m bigkge.pbg train CONFIG` and `python -m bigkge.pbg eval CONFIG`."""

import os

from bigkge.pbg.commands import main

if __name__ == "__main__":
    # Its workers import it before any code of ours, so only their environment can hide its packaging warning.
    os.environ.setdefault("PYTHONWARNINGS", "ignore:pkg_resources is deprecated")
    main()
