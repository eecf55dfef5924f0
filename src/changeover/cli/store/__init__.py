"""`changeover versions` and `changeover export`: look into a store."""
