"""The command-line interface: options, the columns that they name, commands and output files."""
