"""The entry point of ``python -m imvpy``."""

from imvpy._cli.app import main

if __name__ == "__main__":
    main()
