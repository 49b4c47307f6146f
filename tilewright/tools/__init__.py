"""What users run on a compiled model, or on their installation."""
