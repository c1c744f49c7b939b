"""What the workflows return, with its tables, plots and report."""
