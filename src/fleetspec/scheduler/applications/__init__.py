"""What applications may ask of a host through the API, and agents of themselves."""
