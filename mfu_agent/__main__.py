"""Runs the command line as `python -m mfu_agent`."""

import sys

if __name__ == "__main__":
    if sys.argv[1:2] == ["run"] and not (sys.argv[2:] or ["-"])[0].startswith("-"):
        # This becomes a training process, which loads the standard library only.
        from mfu_agent.integrations.script import run_script

        run_script(sys.argv[2:])
    else:
        from mfu_agent.cli import main

        sys.exit(main())
