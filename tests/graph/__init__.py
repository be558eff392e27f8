"""Views and steps."""
