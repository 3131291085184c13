"""What happens to an action between an agent asking for it and its outcome."""
