"""Which images there are: folders, lists, tables, archives and shards."""
