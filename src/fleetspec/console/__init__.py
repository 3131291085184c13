"""The web console. It is static files, which use only the API and need no build."""
