"""Programs and plans on disk."""
