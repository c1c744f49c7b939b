"""Read data files into typed columns.

`files.open_table` selects the reader for a file's format. Each reader returns cells as the file
stores them. Column types are inferred afterwards, in the same way for every format.
"""
