"""One HTML file about training runs and evaluations."""
