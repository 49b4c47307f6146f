"""The entry points through which other frameworks call the compiler."""
