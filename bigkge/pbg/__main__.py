"""`python -m bigkge.pbg train CONFIG` and `python -m bigkge.pbg eval CONFIG`."""

from bigkge.pbg.commands import main

if __name__ == "__main__":
    main()
