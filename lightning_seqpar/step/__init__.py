"""What a running step knows: its shards, its scope and its sharded results."""
