"""Where applications call agents. docs/ingress.md is its manual."""
