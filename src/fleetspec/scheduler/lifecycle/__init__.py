"""All that changes an instance. A function that takes one expects its lock to be held."""
