"""A whole run: plan, write data, train, publish, measure."""
