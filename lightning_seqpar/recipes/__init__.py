"""A ready module, a ready data module and the command."""
