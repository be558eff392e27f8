"""Programs and plans on disk, and archives of them."""
