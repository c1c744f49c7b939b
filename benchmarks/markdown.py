"""Print Markdown tables, a row at a time."""


def print_table_header(*titles):
    """Start a Markdown table in which every column but the first is right-aligned."""
    print()
    print_table_row(*titles)
    print("|:--|" + "--:|" * (len(titles) - 1))


def print_table_row(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)
