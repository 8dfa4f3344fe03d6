"""Output formats: text tables, CSV and JSON records, heat maps, plots and the HTML report."""
