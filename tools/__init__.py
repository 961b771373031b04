"""Scripts for working on Draftsmith. They are no part of the package."""
