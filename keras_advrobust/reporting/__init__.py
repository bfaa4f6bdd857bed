"""Shows an evaluation: tables for the terminal, and the HTML report."""
