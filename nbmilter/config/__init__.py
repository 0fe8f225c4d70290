"""The settings schema, and the loader of the YAML settings file."""
