"""Showing what was measured: the verdict, tables, charts, `report.html` and spreadsheets."""
