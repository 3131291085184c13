"""What consistency groups and cuts add to an instance's life. docs/groups.md describes them."""
