"""Pure decisions, shared by the operator's side and the host."""
