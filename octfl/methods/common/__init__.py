"""The maths and the steps that several methods share."""
