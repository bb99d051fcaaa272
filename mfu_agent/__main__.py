"""Runs the command line as `python -m mfu_agent`."""

import sys

if __name__ == "__main__":
    from mfu_agent.cli import main

    sys.exit(main())
