"""The command line, as `python -m maskrl`."""

from maskrl.cli.main import main

if __name__ == "__main__":
    main(prog_name="maskrl")
