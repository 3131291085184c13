"""PostgreSQL, with or without pgvector."""
