"""Reading label tables and class folders, and giving each scan its label and patient."""
