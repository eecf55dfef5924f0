"""The `changeover` command."""
