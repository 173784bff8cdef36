"""Running a function on stand-ins for its arguments, to learn the work that it issues."""
