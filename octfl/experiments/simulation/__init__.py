"""Running a whole federation on one machine."""
