"""`python -m hurdlemix` is the command line."""

from hurdlemix.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
