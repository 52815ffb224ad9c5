"""The private ops, a file per family. Each runs a back end, and turns its flag into an error."""
