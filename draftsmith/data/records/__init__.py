"""From raw records, in the many shapes of datasets and request logs, to rows."""
