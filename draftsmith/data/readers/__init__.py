"""From files and datasets to raw records, whatever their columns mean."""
