"""Reading and writing drafter folders."""
