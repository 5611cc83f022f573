"""`python -m uncertainty_suite` is the `uncertainty-suite` command."""

from uncertainty_suite.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
