"""Text, figures and the HTML report, rendered from finished tables."""
