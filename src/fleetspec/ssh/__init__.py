"""The one way to reach a spec's host: strict host keys, no prompts, commands run as root."""
