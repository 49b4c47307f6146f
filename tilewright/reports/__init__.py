"""Results for people to read: the cells of tables, and every HTML page."""
