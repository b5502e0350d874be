"""What is particular to transformers models. Imported only when a module holds one."""
