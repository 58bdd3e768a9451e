"""Joins the data side to the model side."""
